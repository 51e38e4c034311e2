-- Creating and removing a family's streams, and a service's groups on them.

-- Creates the streams that are missing, unless the family has another shard count.
-- KEYS: meta, streams... ARGV: shard count, or 0 for no shards.
-- Returns the family's shard count, and whether a stream was lost.
function ops.create()
  local meta, count = KEYS[1], ARGV[2]
  write_despite_maxmemory(meta)
  local stored, written = unpack(call('HMGET', meta, 'shards', 'written'))
  if stored and stored ~= count then return { stored, 0 } end
  local is_lost = false
  for i = 2, #KEYS do
    if call('EXISTS', KEYS[i]) == 0 then
      local is_shard = i > 2
      if (is_shard and stored) or (not is_shard and written) then is_lost = true end
      call('XGROUP', 'CREATE', KEYS[i], '@', '0', 'MKSTREAM')
      call('XGROUP', 'DESTROY', KEYS[i], '@')
    end
  end
  if count ~= '0' then call('HSET', meta, 'shards', count) end
  return { count, is_lost }
end

-- Has a service skip what the streams hold, unless it has read them before.
-- KEYS: meta, streams... ARGV: service.
function ops.start_at_end()
  write_despite_maxmemory(KEYS[1])
  for i = 2, #KEYS do
    if #groups_of_service(KEYS[i], ARGV[2]) == 0 then call('XGROUP', 'CREATE', KEYS[i], ARGV[2], '$', 'MKSTREAM') end
  end
  return 1
end

-- KEYS: replicas, owners, progress, streams... ARGV: service.
function ops.forget()
  call('DEL', KEYS[1], KEYS[2], KEYS[3])
  for i = 4, #KEYS do
    for _, group in ipairs(groups_of_service(KEYS[i], ARGV[2])) do call('XGROUP', 'DESTROY', KEYS[i], group.name) end
  end
  return 1
end

-- Adds an entry even at maxmemory, where that is what lets another one be settled.
-- KEYS: stream. ARGV: the other arguments of XADD.
function ops.add()
  call('XDEL', KEYS[1], '0-0') -- As write_despite_maxmemory, for a stream.
  return call('XADD', KEYS[1], unpack(ARGV, 2))
end

-- Whether an entry that Redis once had is gone, though it was not trimmed.
-- KEYS: meta, stream. ARGV: id, whether other programs trim the stream too.
function ops.is_lost()
  local id = ARGV[2]
  local found = call('XREVRANGE', KEYS[2], id, '-', 'COUNT', 1)[1]
  if (found and found[1] == id) or (not found and ARGV[3] == '1') then return 0 end
  -- Release 0.1.0 raises no horizon, but notes its trimming in the other two fields.
  for _, trimmed_to in ipairs(call('HMGET', KEYS[1], 'horizon', 'cut', 'trimmed')) do
    if trimmed_to and is_before(id, trimmed_to) then return 0 end
  end
  return 1
end

