-- A replica holds its pending entries for as long as it renews its place in the family's hash.
-- Its consumers are named `pr-REPLICA-EPOCH`, with a new epoch after each doubtful read.

local function replica_of(consumer)
  return string.match(consumer, '^pr%-(%x+)%-%d+$')
end

-- An entry's delivery count is one more than its holders that died. `me` moves the pending entry.
-- If its own replica had it under a lease that was lost, it may have run, though nobody died.
local function deliveries_after_move(pending, me, lost_before)
  local holder, count = pending[2], math.max(pending[4], 1)
  if holder == RELEASED then return count end
  if replica_of(holder) ~= replica_of(me) then return count + 1 end
  local was_lost = tonumber(string.match(holder, '%d+$')) < tonumber(lost_before)
  return was_lost and math.max(count, 2) or count
end

local function consumers_of(stream, group)
  local consumers = pcall_redis('XINFO', 'CONSUMERS', stream, group)
  if consumers.err then return nil end
  for i, consumer in ipairs(consumers) do consumers[i] = record_of(consumer) end
  return consumers
end

-- Whether `me` may take the consumer's entries.
local function is_abandoned(consumer, me, live)
  if consumer.name == me then return false end
  local replica = replica_of(consumer.name)
  return replica == replica_of(me) or not live[replica or '']
end

-- In a dialect's stream, a TypeScript replica. It has no lease: its entries move one by one, when idle.
local function is_peer(consumer)
  return consumer.name ~= RELEASED and not replica_of(consumer.name)
end

-- Peers take what has been idle for long, so a live replica's entries must never seem so.
-- Returns whether there may be more to refresh.
local function refresh(stream, group, me, idle)
  local ids = {}
  for i, pending in ipairs(call('XPENDING', stream, group, 'IDLE', idle, '-', '+', STEP_ENTRIES, me)) do
    ids[i] = pending[1]
  end
  local count = #ids
  ids[count + 1] = 'JUSTID'
  if count > 0 then call('XCLAIM', stream, group, me, 0, unpack(ids)) end
  return count == STEP_ENTRIES
end

-- Renews a replica's lease on a family. `Renewal` in tenancy.rs names what it returns.
-- KEYS: replicas, owners, meta, streams...
-- ARGV: consumer, group, lease, is stopping, the shard count that the replica knows, claim idle (0
-- where there are no peers).
function ops.tend()
  local me, group, lease, claim_idle = ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[7])
  write_despite_maxmemory(KEYS[1])
  local now = now_millis()
  local ends = (now + lease) * (ARGV[5] == '1' and -1 or 1)
  local live, was_live = renew(KEYS[1], replica_of(me), ends, now)
  local shards, written = unpack(call('HMGET', KEYS[3], 'shards', 'written'))
  -- Redis has lost the count, and senders that know it may still be writing to the shards.
  if not shards and ARGV[6] ~= '0' then
    shards = ARGV[6]
    call('HSET', KEYS[3], 'shards', shards)
  end

  local has_new_group, has_new_stream, is_unfinished, orphaned = false, false, false, {}
  for i = 4, #KEYS do
    local stream, has_orphans = KEYS[i], false
    local consumers = consumers_of(stream, group)
    if not consumers then
      has_new_group, has_new_stream = true, has_new_stream or call('EXISTS', stream) == 0
      call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
    end
    for _, consumer in ipairs(consumers or {}) do
      if claim_idle > 0 and is_peer(consumer) then
        has_orphans = has_orphans or consumer.pending > 0
          and #call('XPENDING', stream, group, 'IDLE', ARGV[7], '-', '+', 1, consumer.name) > 0
      elseif claim_idle > 0 and consumer.name == me then
        is_unfinished = refresh(stream, group, me, whole(claim_idle / 4)) or is_unfinished
      elseif is_abandoned(consumer, me, live) then
        -- Deleting a consumer discards its pending entries, so only an empty one goes.
        if consumer.pending == 0 then call('XGROUP', 'DELCONSUMER', stream, group, consumer.name) end
        has_orphans = has_orphans or consumer.pending > 0
      end
    end
    if has_orphans then orphaned[#orphaned + 1] = i - 4 end
    remove_ttl(stream)
  end

  local staying, owners = {}, {}
  for replica, its_end in pairs(live) do
    if its_end > 0 then staying[#staying + 1] = replica end
  end
  for shard, owner in pairs(record_of(call('HGETALL', KEYS[2]))) do
    if live[owner] then
      owners[#owners + 1] = shard
      owners[#owners + 1] = owner
    end
  end
  return { now, was_live, has_new_group, has_new_stream, is_unfinished, written or 0, orphaned, shards or 0, staying, owners }
end

-- Takes abandoned entries. KEYS: replicas, progress, stream.
-- ARGV: consumer, group, most entries, most bytes, claim idle, the first epoch of the present lease.
function ops.adopt()
  local stream, me, group = KEYS[3], ARGV[2], ARGV[3]
  local most, bytes_left = tonumber(ARGV[4]), tonumber(ARGV[5])
  write_despite_maxmemory(KEYS[2])
  local live = live_replicas(KEYS[1], now_millis())
  local consumers = consumers_of(stream, group)
  if not consumers or not live[replica_of(me)] then return redis.error_reply('NOGROUP the lease is lost') end

  local adopted, vanished = {}, 0
  for _, consumer in ipairs(consumers) do
    if is_abandoned(consumer, me, live) and consumer.pending > 0 then
      local idle = is_peer(consumer) and ARGV[6] or 0
      for _, pending in ipairs(call('XPENDING', stream, group, 'IDLE', idle, '-', '+', most + 1, consumer.name)) do
        if #adopted + vanished >= most or bytes_left <= 0 then return { 1, vanished, adopted } end
        local id, count = pending[1], deliveries_after_move(pending, me, ARGV[7])
        local entry = call('XCLAIM', stream, group, me, 0, id, 'RETRYCOUNT', count)[1]
        if entry and entry[2] then
          adopted[#adopted + 1] = { entry, count - 1, call('HGET', KEYS[2], stream .. ' ' .. id) }
          bytes_left = bytes_left - bytes_in(entry)
        else
          call('XACK', stream, group, id)
          call('HDEL', KEYS[2], stream .. ' ' .. id)
          vanished = vanished + 1
        end
      end
    end
  end
  return { 0, vanished, adopted }
end

-- KEYS: progress, stream. ARGV: replica, group, then an action, an id and a record for each entry.
function ops.settle()
  local progress, stream, replica, group = KEYS[1], KEYS[2], ARGV[2], ARGV[3]
  write_despite_maxmemory(progress)
  local owns_whole_group = string.find(group, '@', 1, true)
  for i = 4, #ARGV, 3 do
    local action, id, field = ARGV[i], ARGV[i + 1], stream .. ' ' .. ARGV[i + 1]
    if action == 'done' then
      if call('XACK', stream, group, id) == 1 then call('HDEL', progress, field) end
    else
      local pending = pcall_redis('XPENDING', stream, group, id, id, 1)[1]
      if pending and (owns_whole_group or replica_of(pending[2]) == replica) then
        if ARGV[i + 2] ~= '' then call('HSET', progress, field, ARGV[i + 2]) end
        if action == 'release' then call('XCLAIM', stream, group, RELEASED, 0, id, 'JUSTID') end
      end
    end
  end
  return 1
end

-- Does one step of releasing all that a replica has, and then removes its names.
-- KEYS: replicas, streams... ARGV: consumer, group, the first epoch of the present lease.
-- Returns whether there is more to do.
function ops.leave()
  local me, group, room = ARGV[2], ARGV[3], STEP_ENTRIES
  write_despite_maxmemory(KEYS[1])
  for i = 2, #KEYS do
    for _, consumer in ipairs(consumers_of(KEYS[i], group) or {}) do
      if replica_of(consumer.name) == replica_of(me) then
        for _, pending in ipairs(call('XPENDING', KEYS[i], group, '-', '+', room, consumer.name)) do
          local count = deliveries_after_move(pending, me, ARGV[4])
          call('XCLAIM', KEYS[i], group, RELEASED, 0, pending[1], 'RETRYCOUNT', count, 'JUSTID')
        end
        room = room - consumer.pending
        if room < 0 then return 1 end
        call('XGROUP', 'DELCONSUMER', KEYS[i], group, consumer.name)
      end
    end
  end
  call('HDEL', KEYS[1], replica_of(me))
  return 0
end

