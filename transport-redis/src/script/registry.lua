-- The registry. A change to it writes a new token to a field of the hash `versions`, which every
-- process polls.

-- Sets each of `fields` to `number`, unless it is that high already.
function ops.record(keys, args)
  write_despite_maxmemory(keys.versions)
  local has_changed = false
  for _, field in ipairs(args.fields) do
    if (tonumber(call('HGET', keys.hash, field)) or -1) < tonumber(args.number) then
      call('HSET', keys.hash, field, args.number)
      has_changed = true
    end
  end
  if has_changed then call('HSET', keys.versions, args.version_field, args.token) end
  return true
end

-- Writes a new token, even at maxmemory.
function ops.new_version(keys, args)
  write_despite_maxmemory(keys.versions)
  return call('HSET', keys.versions, args.version_field, args.token)
end

-- Records a new topic, unless there are `most` of its kind already. Returns whether it is on record.
function ops.admit_topic(keys, args)
  if call('HEXISTS', keys.topics, args.topic) == 1 then return true end
  if call('HLEN', keys.topics) >= args.most then
    local kind, count = string.match(args.topic, '^%S+'), 0
    for _, other in ipairs(call('HKEYS', keys.topics)) do
      if string.match(other, '^%S+') == kind then count = count + 1 end
    end
    if count >= args.most then return false end
  end
  write_despite_maxmemory(keys.versions)
  call('HSET', keys.topics, args.topic, 0)
  call('HSET', keys.versions, args.version_field, args.token)
  return true
end

-- Returns the patterns that a service has on record.
function ops.patterns(keys, args)
  local patterns = {}
  for _, field in ipairs(call('HKEYS', keys.subscriptions)) do
    local service, pattern = string.match(field, '^(%S+) (.+)$')
    if service == args.service then patterns[#patterns + 1] = pattern end
  end
  return patterns
end

-- Lists a replica as running for another lease, and returns whether it was listed before.
-- Empty `routes` leave the stored ones as they are, so a replica that was not listed stays unlisted.
function ops.heartbeat(keys, args)
  local replica, now = args.replica, now_millis()
  write_despite_maxmemory(keys.replicas)
  local was_listed = live_replicas(keys.replicas, now)[replica] ~= nil and call('HEXISTS', keys.routes, replica) == 1
  if args.routes == '' and not was_listed then return false end
  local live = renew_replica(keys.replicas, replica, now + args.lease, now)
  if args.routes ~= '' then call('HSET', keys.routes, replica, args.routes) end
  for _, other in ipairs(call('HKEYS', keys.routes)) do
    if not live[other] then call('HDEL', keys.routes, other) end
  end
  remove_ttl(keys.routes)
  return was_listed
end

-- Returns the routes of each running replica. They are left empty for the `known` replicas.
function ops.running_replicas(keys, args)
  local is_known, routes = {}, {}
  for _, replica in ipairs(args.known) do is_known[replica] = true end
  for replica in pairs((live_replicas(keys.replicas, now_millis()))) do
    routes[replica] = not is_known[replica] and call('HGET', keys.routes, replica) or ''
  end
  return named(routes)
end

