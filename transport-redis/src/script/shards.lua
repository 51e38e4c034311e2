-- A shard's owner reads through a group of its own name. Taking the shard replaces that group, so
-- Redis itself refuses the reads and acknowledgements of an earlier owner, however late they come.

-- Does one step of moving the service's position and pending entries to the group `name`. An old
-- group is destroyed only once it is empty, so the next owner can finish a move that was cut short.
-- Returns whether the move is finished, and whether an entry or the whole stream was found to be gone.
local function move_to_group(stream, name, args)
  local is_data_lost = call('EXISTS', stream) == 0
  local groups, own = groups_of_service(stream, args.service), nil
  local position, room = position_of(groups), STEP_ENTRIES
  for _, group in ipairs(groups) do
    if group.name == name then own = group end
  end
  if not own then
    local read = #groups == 1 and groups[1]['entries-read']
    call('XGROUP', 'CREATE', stream, name, position, 'MKSTREAM', unpack(read and { 'ENTRIESREAD', read } or {}))
  elseif own['last-delivered-id'] ~= position then
    call('XGROUP', 'SETID', stream, name, position)
  end
  for _, old in ipairs(groups) do
    if old ~= own then
      for _, pending in ipairs(pending_entries(stream, old.name, '-', '+', room)) do
        local count = deliveries_after_move(pending, args.consumer, args.lease_epoch)
        local moved = call('XCLAIM', stream, name, RELEASED, 0, pending.id, 'RETRYCOUNT', count, 'FORCE', 'JUSTID')
        is_data_lost = is_data_lost or #moved == 0
        call('XACK', stream, old.name, pending.id)
      end
      room = room - old.pending
      if room < 0 then return false, is_data_lost end
      call('XGROUP', 'DESTROY', stream, old.name)
    end
  end
  return true, is_data_lost
end

-- Does one step of taking a shard that is free, or that is ours under an earlier consumer name.
function ops.take_shard(keys, args)
  local stream, replica = keys.stream, replica_of(args.consumer)
  write_despite_maxmemory(keys.owners)
  local live, owner = live_replicas(keys.replicas, now_millis()), call('HGET', keys.owners, args.shard)
  local has_other_owner = owner and owner ~= replica and live[owner]
  if not live[replica] or call('HGET', keys.meta, 'shards') ~= args.shards or has_other_owner then
    return named { is_refused = true }
  end
  call('HSET', keys.owners, args.shard, replica)
  local is_finished, is_data_lost = move_to_group(stream, args.service .. '@' .. args.consumer, args)
  local results = { is_finished = is_finished, is_data_lost = is_data_lost }
  if call('XLEN', stream) > 0 then
    local groups = groups_of_service(stream, args.service)
    results.has_pending = groups[1].pending > 0
    results.has_unread = #call('XRANGE', stream, '(' .. position_of(groups), '+', 'COUNT', 1) > 0
  end
  return named(results)
end

-- Does one step of moving a shard back to the group of the service's plain name, and then frees it.
function ops.give_up_shard(keys, args)
  write_despite_maxmemory(keys.owners)
  if call('HGET', keys.owners, args.shard) ~= replica_of(args.consumer) then return named { is_refused = true } end
  local is_finished, is_data_lost = move_to_group(keys.stream, args.service, args)
  if is_finished then call('HDEL', keys.owners, args.shard) end
  return named { is_finished = is_finished, is_data_lost = is_data_lost }
end

