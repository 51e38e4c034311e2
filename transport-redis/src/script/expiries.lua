-- The hash `expiries` has the time at which each key of the calls is to be deleted.

-- KEYS: expiries. ARGV: keys and their lifetimes from now.
function ops.extend()
  local now = now_millis()
  write_despite_maxmemory(KEYS[1])
  for i = 2, #ARGV, 2 do call('HSET', KEYS[1], ARGV[i], whole(now + ARGV[i + 1])) end
  return 1
end

-- Returns one step of the keys whose time is up. First it forgets those given, unless they have
-- been extended meanwhile. KEYS: expiries. ARGV: keys that were deleted.
function ops.expired()
  local now, expiries, expired = now_millis(), record_of(call('HGETALL', KEYS[1])), {}
  local function is_due(key) return (tonumber(expiries[key]) or 0) <= now end
  for i = 2, #ARGV do
    if is_due(ARGV[i]) then call('HDEL', KEYS[1], ARGV[i]) end
    expiries[ARGV[i]] = nil
  end
  for key in pairs(expiries) do
    if is_due(key) and #expired < STEP_ENTRIES then expired[#expired + 1] = key end
  end
  return expired
end

-- A key with a TTL is in use by release 0.1.0, which does not extend it in the hash. KEYS: key.
function ops.expire()
  return call('PTTL', KEYS[1]) == -1 and call('UNLINK', KEYS[1])
end

