-- Creating and removing a topic's streams, and a service's groups on them.

-- Creates the streams that are missing, unless the topic has another shard count than `args.shards`.
-- The first stream is the one for events with no key, and the others are the shards.
function ops.create(keys, args)
  write_despite_maxmemory(keys.meta)
  local stored, written = unpack(call('HMGET', keys.meta, 'shards', 'written'))
  if stored and stored ~= args.shards then return named { shards = stored } end
  local is_data_lost = false
  for i, stream in ipairs(keys.streams) do
    if call('EXISTS', stream) == 0 then
      local is_shard = i > 1
      if (is_shard and stored) or (not is_shard and written) then is_data_lost = true end
      -- Redis has no command that only creates an empty stream.
      call('XGROUP', 'CREATE', stream, '@', '0', 'MKSTREAM')
      call('XGROUP', 'DESTROY', stream, '@')
    end
  end
  if args.shards ~= '0' then call('HSET', keys.meta, 'shards', args.shards) end
  return named { shards = args.shards, is_data_lost = is_data_lost }
end

-- Has a service skip what the streams hold, unless it has read them before.
function ops.start_at_end(keys, args)
  write_despite_maxmemory(keys.meta)
  for _, stream in ipairs(keys.streams) do
    if #groups_of_service(stream, args.service) == 0 then call('XGROUP', 'CREATE', stream, args.service, '$', 'MKSTREAM') end
  end
  return true
end

-- Removes a service's groups from a topic, with its leases and progress.
function ops.remove_groups(keys, args)
  call('DEL', keys.replicas, keys.owners, keys.progress)
  for _, stream in ipairs(keys.streams) do
    for _, group in ipairs(groups_of_service(stream, args.service)) do call('XGROUP', 'DESTROY', stream, group.name) end
  end
  return true
end

-- Runs XADD even at maxmemory. It is for an entry whose writing lets another one be settled.
function ops.force_add(keys, args)
  call('XDEL', keys.stream, '0-0') -- This is write_despite_maxmemory for a stream.
  return call('XADD', keys.stream, unpack(args.xadd_arguments))
end

-- Whether an entry that Redis once had is gone, though it was not trimmed.
function ops.is_lost(keys, args)
  local found = call('XREVRANGE', keys.stream, args.id, '-', 'COUNT', 1)[1]
  if found and found[1] == args.id then return false end
  if not found and args.is_trimmed_by_others then return false end
  -- Release 0.1.0 does not raise the horizon, but records its trimming in the other two fields.
  for _, trimmed_to in ipairs(call('HMGET', keys.meta, 'horizon', 'cut', 'trimmed')) do
    if trimmed_to and is_before(args.id, trimmed_to) then return false end
  end
  return true
end

