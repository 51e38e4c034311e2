-- A shard's owner reads through a group of its own name. Taking the shard replaces that group, so
-- Redis itself refuses the reads and acknowledgements of an earlier owner, however late they come.

local function regroup(stream, service, name, owner_died)
  local old = group_of(stream, service)
  if not old then return call('XGROUP', 'CREATE', stream, name, '0', 'MKSTREAM') end
  if old.name ~= name then
    local position = { old['last-delivered-id'] }
    if old['entries-read'] then position = { position[1], 'ENTRIESREAD', old['entries-read'] } end
    call('XGROUP', 'CREATE', stream, name, unpack(position))
  end
  for _, pending in ipairs(call('XPENDING', stream, old.name, '-', '+', old.pending)) do
    local count = pending[4] + ((owner_died and pending[2] ~= RELEASED) and 1 or 0)
    call('XCLAIM', stream, name, RELEASED, 0, pending[1], 'RETRYCOUNT', count, 'FORCE', 'JUSTID')
  end
  if old.name ~= name then call('XGROUP', 'DESTROY', stream, old.name) end
end

-- KEYS: owners, replicas, meta, shard. ARGV: consumer, service, shard number, shard count.
function ops.take()
  local replica, service, shard = replica_of(ARGV[2]), ARGV[3], ARGV[4]
  write_despite_maxmemory(KEYS[1])
  local live, owner = live_replicas(KEYS[2], now_millis()), call('HGET', KEYS[1], shard)
  local is_anothers = owner and owner ~= replica
  if not live[replica] or call('HGET', KEYS[3], 'shards') ~= ARGV[5] or (is_anothers and live[owner]) then
    return 0
  end
  regroup(KEYS[4], service, service .. '@' .. ARGV[2], is_anothers)
  call('HSET', KEYS[1], shard, replica)
  return 1
end

-- KEYS: owners, shard. ARGV: replica, service, shard number.
function ops.give()
  write_despite_maxmemory(KEYS[1])
  if call('HGET', KEYS[1], ARGV[4]) ~= ARGV[2] then return 0 end
  regroup(KEYS[2], ARGV[3], ARGV[3], false)
  return call('HDEL', KEYS[1], ARGV[4])
end

-- Has a service skip what the streams hold, unless it has read them before.
-- KEYS: streams... ARGV: service.
function ops.start_at_end()
  for _, stream in ipairs(KEYS) do
    if not group_of(stream, ARGV[2]) then call('XGROUP', 'CREATE', stream, ARGV[2], '$', 'MKSTREAM') end
  end
  return 1
end

-- KEYS: meta, streams...
function ops.create()
  write_despite_maxmemory(KEYS[1])
  for i = 2, #KEYS do
    if call('EXISTS', KEYS[i]) == 0 then
      call('XGROUP', 'CREATE', KEYS[i], '@', '0', 'MKSTREAM')
      call('XGROUP', 'DESTROY', KEYS[i], '@')
    end
  end
  return 1
end

-- Gives the family's shard count, which is the one offered if it has none yet.
-- KEYS: meta. ARGV: count.
function ops.shard_count()
  write_despite_maxmemory(KEYS[1])
  call('HSETNX', KEYS[1], 'shards', ARGV[2])
  return call('HGET', KEYS[1], 'shards')
end

-- KEYS: replicas, owners, progress, streams... ARGV: service.
function ops.forget()
  call('DEL', KEYS[1], KEYS[2], KEYS[3])
  for i = 4, #KEYS do
    local group = group_of(KEYS[i], ARGV[2])
    if group then call('XGROUP', 'DESTROY', KEYS[i], group.name) end
  end
  return 1
end

