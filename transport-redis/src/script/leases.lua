-- A replica holds its pending entries for as long as it renews its lease in the topic's `replicas`
-- hash. Its consumers are named `pr-REPLICA-EPOCH`. The epoch rises after each read that may have
-- taken entries without the replica seeing them, so that these can be claimed like a dead replica's.

local function replica_of(consumer)
  return string.match(consumer, '^pr%-(%x+)%-%d+$')
end

-- The delivery count of a pending entry once the consumer `me` has moved it. The count is one more
-- than the entry's holders that died. It is at least 2 if our own replica had the entry before
-- `lease_epoch`, under a lease that it lost: nobody died, but the entry may have run.
local function deliveries_after_move(pending, me, lease_epoch)
  local count = math.max(pending.deliveries, 1)
  if pending.consumer == RELEASED then return count end
  if replica_of(pending.consumer) ~= replica_of(me) then return count + 1 end
  local was_lost = tonumber(string.match(pending.consumer, '%d+$')) < lease_epoch
  return was_lost and math.max(count, 2) or count
end

-- Returns nil if the stream or the group is missing.
local function consumers_of(stream, group)
  local consumers = pcall_redis('XINFO', 'CONSUMERS', stream, group)
  if consumers.err then return nil end
  for i, consumer in ipairs(consumers) do consumers[i] = table_of(consumer) end
  return consumers
end

-- Whether `me` may claim the consumer's entries.
local function is_abandoned(consumer, me, live)
  if consumer.name == me then return false end
  local replica = replica_of(consumer.name)
  return replica == replica_of(me) or not live[replica or '']
end

-- How a replica treats the other consumers of its group. A call chooses with `args.rules`.
--   prepare   runs for each stream at each renewal, if the rules have it.
--   inspect   runs for each consumer at each renewal. It returns whether there are entries to claim,
--             and whether the next renewal should come at once.
--   min_idle  says for how long a consumer's entries must have been idle before they are claimed.
local group_rules = { leased = {} }

function group_rules.leased.inspect(stream, consumer, args, live)
  if not is_abandoned(consumer, args.consumer, live) then return false, false end
  -- Deleting a consumer discards its pending entries, so only an empty one is deleted.
  if consumer.pending == 0 then call('XGROUP', 'DELCONSUMER', stream, args.group, consumer.name) end
  return consumer.pending > 0, false
end

function group_rules.leased.min_idle()
  return 0
end

-- Whether any of the streams has an entry that the service has yet to read or to settle.
local function has_backlog(streams, service)
  for _, stream in ipairs(streams) do
    if call('XLEN', stream) > 0 then
      local groups = groups_of_service(stream, service)
      for _, group in ipairs(groups) do
        if group.pending > 0 then return true end
      end
      if #call('XRANGE', stream, '(' .. position_of(groups), '+', 'COUNT', 1) > 0 then return true end
    end
  end
  return false
end

-- Renews a replica's lease on a source, and reports what it must know of the streams and shards.
function ops.renew(keys, args)
  local rules = group_rules[args.rules or 'leased']
  write_despite_maxmemory(keys.replicas)
  local now = now_millis()
  local ends = (now + args.lease) * (args.is_stopping and -1 or 1)
  local live, was_live = renew_replica(keys.replicas, replica_of(args.consumer), ends, now)
  local shards, written = unpack(call('HMGET', keys.meta, 'shards', 'written'))
  -- Redis has lost the shard count, and senders that know it may still be writing to the shards.
  if not shards and args.known_shards ~= '0' then
    shards = args.known_shards
    call('HSET', keys.meta, 'shards', shards)
  end

  local has_new_group, has_new_stream, is_unfinished, unclaimed = false, false, false, {}
  local holders = {}
  for i, stream in ipairs(keys.streams) do
    if rules.prepare then rules.prepare(stream, keys.progress, args.group) end
    local consumers, has_unclaimed = consumers_of(stream, args.group), false
    if not consumers then
      has_new_group, has_new_stream = true, has_new_stream or call('EXISTS', stream) == 0
      call('XGROUP', 'CREATE', stream, args.group, '0', 'MKSTREAM')
    end
    for _, consumer in ipairs(consumers or {}) do
      local has_entries, has_more_to_do = rules.inspect(stream, consumer, args, live)
      has_unclaimed, is_unfinished = has_unclaimed or has_entries, is_unfinished or has_more_to_do
      local replica = replica_of(consumer.name)
      if consumer.pending > 0 and live[replica or ''] and replica ~= replica_of(args.consumer) then
        holders[replica] = whole(live[replica])
      end
    end
    if has_unclaimed then unclaimed[#unclaimed + 1] = i - 1 end
    remove_ttl(stream)
  end

  local staying, owners = {}, {}
  for replica, its_end in pairs(live) do
    if its_end > 0 then staying[#staying + 1] = replica end
  end
  for shard, owner in pairs(table_of(call('HGETALL', keys.owners))) do
    if live[owner] then owners[shard] = owner end
  end
  return named {
    now = now,
    was_live = was_live,
    has_new_group = has_new_group,
    has_new_stream = has_new_stream,
    is_unfinished = is_unfinished,
    written = written or 0,
    unclaimed = unclaimed,
    holders = named(holders),
    ownership = named {
      count = shards or 0,
      staying = staying,
      owners = named(owners),
      has_backlog = has_backlog(keys.watched_shards, args.group),
    },
  }
end

-- Claims abandoned entries, the oldest first, up to `most_entries` and about `most_bytes`.
function ops.claim(keys, args)
  local rules = group_rules[args.rules or 'leased']
  local stream, me, group = keys.stream, args.consumer, args.group
  write_despite_maxmemory(keys.progress)
  local live = live_replicas(keys.replicas, now_millis())
  local consumers = consumers_of(stream, group)
  if not consumers or not live[replica_of(me)] then return redis.error_reply('NOGROUP the lease is lost') end

  local abandoned, holders = {}, 0
  for _, consumer in ipairs(consumers) do
    if is_abandoned(consumer, me, live) and consumer.pending > 0 then
      local idle = rules.min_idle(consumer, args)
      for _, pending in ipairs(pending_entries(stream, group, 'IDLE', idle, '-', '+', args.most_entries + 1, consumer.name)) do
        abandoned[#abandoned + 1] = pending
      end
      holders = holders + 1
    end
  end
  if holders > 1 then table.sort(abandoned, function(a, b) return is_before(a.id, b.id) end) end

  local entries, deleted, bytes = {}, 0, 0
  for _, pending in ipairs(abandoned) do
    if #entries + deleted >= args.most_entries or bytes >= args.most_bytes then
      return named { has_more = true, deleted = deleted, entries = entries }
    end
    local count, field = deliveries_after_move(pending, me, args.lease_epoch), progress_field(stream, pending.id)
    local entry = call('XCLAIM', stream, group, me, 0, pending.id, 'RETRYCOUNT', count)[1]
    if entry and entry[2] then
      entries[#entries + 1] = named { entry = entry, takeovers = count - 1, record = call('HGET', keys.progress, field) }
      bytes = bytes + bytes_in(entry)
    else
      call('XACK', stream, group, pending.id)
      call('HDEL', keys.progress, field)
      deleted = deleted + 1
    end
  end
  return named { has_more = false, deleted = deleted, entries = entries }
end

-- Applies an action to each of `ids`: 'done', 'save' or 'release'. The last two store the entry's
-- record, unless that is empty. `ids`, `actions` and `records` are lists of one length.
function ops.settle(keys, args)
  local stream, group = keys.stream, args.group
  write_despite_maxmemory(keys.progress)
  local is_shard_owner = service_of(group) ~= group
  for i, id in ipairs(args.ids) do
    local action, record, field = args.actions[i], args.records[i], progress_field(stream, id)
    if action == 'done' then
      if call('XACK', stream, group, id) == 1 then call('HDEL', keys.progress, field) end
    else
      -- The group is gone if another replica has taken the shard.
      local pending = pcall_redis('XPENDING', stream, group, id, id, 1)[1]
      if pending and (is_shard_owner or replica_of(pending_entry(pending).consumer) == args.replica) then
        if record ~= '' then call('HSET', keys.progress, field, record) end
        if action == 'release' then call('XCLAIM', stream, group, RELEASED, 0, id, 'JUSTID') end
      end
    end
  end
  return true
end

-- Does one step of releasing all that a replica has, and at the end removes its consumers and its
-- lease. Returns whether there is more to do.
function ops.leave(keys, args)
  local me, group, room = args.consumer, args.group, STEP_ENTRIES
  write_despite_maxmemory(keys.replicas)
  for _, stream in ipairs(keys.streams) do
    for _, consumer in ipairs(consumers_of(stream, group) or {}) do
      if replica_of(consumer.name) == replica_of(me) then
        for _, pending in ipairs(pending_entries(stream, group, '-', '+', room, consumer.name)) do
          local count = deliveries_after_move(pending, me, args.lease_epoch)
          call('XCLAIM', stream, group, RELEASED, 0, pending.id, 'RETRYCOUNT', count, 'JUSTID')
        end
        room = room - consumer.pending
        if room < 0 then return true end
        call('XGROUP', 'DELCONSUMER', stream, group, consumer.name)
      end
    end
  end
  call('HDEL', keys.replicas, replica_of(me))
  return false
end

