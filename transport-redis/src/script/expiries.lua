-- The hash `expiries` has the time at which each key of the calls is to be deleted.

-- Keeps each of `names` for the matching one of `lifetimes`, in milliseconds from now.
function ops.extend_expiries(keys, args)
  local now = now_millis()
  write_despite_maxmemory(keys.expiries)
  for i, name in ipairs(args.names) do call('HSET', keys.expiries, name, whole(now + args.lifetimes[i])) end
  return true
end

-- Returns one step of the keys whose time is up. First it removes the `deleted` keys from the hash,
-- unless they have been extended meanwhile.
function ops.expired_keys(keys, args)
  local now, expiries, expired = now_millis(), table_of(call('HGETALL', keys.expiries)), {}
  local function is_due(key) return (tonumber(expiries[key]) or 0) <= now end
  for _, key in ipairs(args.deleted) do
    if is_due(key) then call('HDEL', keys.expiries, key) end
    expiries[key] = nil
  end
  for key in pairs(expiries) do
    if is_due(key) and #expired < STEP_ENTRIES then expired[#expired + 1] = key end
  end
  return expired
end

-- A key with a TTL stays. It is in use by release 0.1.0, which does not extend it in the hash.
function ops.delete_expired(keys)
  return call('PTTL', keys.expired) == -1 and call('UNLINK', keys.expired)
end

