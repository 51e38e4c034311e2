-- KEYS: bell, hash. ARGV: bell's field, token, then fields and numbers, which only rise.
-- Rings the bell if the hash changed, or if there is nothing to write.
function ops.announce()
  write_despite_maxmemory(KEYS[1])
  local has_changed = #ARGV == 3
  for i = 4, #ARGV, 2 do
    if (tonumber(call('HGET', KEYS[2], ARGV[i])) or -1) < tonumber(ARGV[i + 1]) then
      call('HSET', KEYS[2], ARGV[i], ARGV[i + 1])
      has_changed = true
    end
  end
  if has_changed then call('HSET', KEYS[1], ARGV[2], ARGV[3]) end
  return 1
end

-- Records a new family, unless there are too many of its kind. Returns whether it is recorded.
-- KEYS: bell, families. ARGV: bell's field, token, family, the most of its kind.
function ops.admit()
  local family, most = ARGV[4], tonumber(ARGV[5])
  if call('HEXISTS', KEYS[2], family) == 1 then return 1 end
  if call('HLEN', KEYS[2]) >= most then
    local kind, count = string.match(family, '^%S+'), 0
    for _, other in ipairs(call('HKEYS', KEYS[2])) do
      if string.match(other, '^%S+') == kind then count = count + 1 end
    end
    if count >= most then return 0 end
  end
  write_despite_maxmemory(KEYS[1])
  call('HSET', KEYS[2], family, 0)
  call('HSET', KEYS[1], ARGV[2], ARGV[3])
  return 1
end

-- KEYS: subscriptions. ARGV: service. Returns the patterns that it has on record.
function ops.patterns()
  local patterns = {}
  for _, field in ipairs(call('HKEYS', KEYS[1])) do
    local service, pattern = string.match(field, '^(%S+) (.+)$')
    if service == ARGV[2] then patterns[#patterns + 1] = pattern end
  end
  return patterns
end

-- KEYS: replicas, routes. ARGV: replica, lease, its routes or nothing. Returns whether it was
-- listed. One that was not must give its routes, or stays unlisted.
function ops.advertise()
  local replica, now = ARGV[2], now_millis()
  write_despite_maxmemory(KEYS[1])
  local was_listed = live_replicas(KEYS[1], now)[replica] and call('HEXISTS', KEYS[2], replica) or 0
  if ARGV[4] == '' and was_listed == 0 then return 0 end
  local live = renew(KEYS[1], replica, now + tonumber(ARGV[3]), now)
  if ARGV[4] ~= '' then call('HSET', KEYS[2], replica, ARGV[4]) end
  for _, other in ipairs(call('HKEYS', KEYS[2])) do
    if not live[other] then call('HDEL', KEYS[2], other) end
  end
  remove_ttl(KEYS[2])
  return was_listed
end

-- KEYS: replicas, routes. ARGV: replicas whose routes the caller has.
-- Returns each live replica and its routes, or nothing in place of those that the caller has.
function ops.siblings()
  local known, siblings = {}, {}
  for i = 2, #ARGV do known[ARGV[i]] = true end
  for replica in pairs((live_replicas(KEYS[1], now_millis()))) do
    siblings[#siblings + 1] = replica
    siblings[#siblings + 1] = not known[replica] and call('HGET', KEYS[2], replica) or ''
  end
  return siblings
end

