-- A shard's owner reads through a group of its own name. Taking the shard replaces that group, so
-- Redis itself refuses the reads and acknowledgements of an earlier owner, however late they come.

local REFUSED, DONE, UNFINISHED = 0, 1, 2

-- Does one step of moving the service's position and pending entries to the group `name`. An old
-- group goes only once it is empty, so whoever comes next can finish a move that was cut short.
-- Returns DONE or UNFINISHED, and whether an entry or the whole stream was found to be gone.
local function regroup(stream, service, name, me, lost_before)
  local is_lost = call('EXISTS', stream) == 0
  local groups, own = groups_of_service(stream, service), nil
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
      for _, pending in ipairs(call('XPENDING', stream, old.name, '-', '+', room)) do
        local count = deliveries_after_move(pending, me, lost_before)
        local moved = call('XCLAIM', stream, name, RELEASED, 0, pending[1], 'RETRYCOUNT', count, 'FORCE', 'JUSTID')
        is_lost = is_lost or #moved == 0
        call('XACK', stream, old.name, pending[1])
      end
      room = room - old.pending
      if room < 0 then return UNFINISHED, is_lost end
      call('XGROUP', 'DESTROY', stream, old.name)
    end
  end
  return DONE, is_lost
end

-- KEYS: owners, replicas, meta, shard.
-- ARGV: consumer, service, shard number, shard count, the first epoch of the present lease.
-- Returns the state of the move, whether data is gone, and whether entries are pending or unread.
function ops.take()
  local stream, me, service, shard = KEYS[4], ARGV[2], ARGV[3], ARGV[4]
  local replica, name = replica_of(me), service .. '@' .. me
  write_despite_maxmemory(KEYS[1])
  local live, owner = live_replicas(KEYS[2], now_millis()), call('HGET', KEYS[1], shard)
  local is_anothers = owner and owner ~= replica and live[owner]
  if not live[replica] or call('HGET', KEYS[3], 'shards') ~= ARGV[5] or is_anothers then
    return { REFUSED, 0, 0, 0 }
  end
  call('HSET', KEYS[1], shard, replica)
  local state, is_lost = regroup(stream, service, name, me, ARGV[6])
  if call('XLEN', stream) == 0 then return { state, is_lost, 0, 0 } end
  local groups = groups_of_service(stream, service)
  local unread = call('XRANGE', stream, '(' .. position_of(groups), '+', 'COUNT', 1)
  return { state, is_lost, groups[1].pending > 0, #unread }
end

-- KEYS: owners, shard. ARGV: consumer, service, shard number, the first epoch of the present lease.
-- Returns the same as `take`.
function ops.give()
  local me, service, shard = ARGV[2], ARGV[3], ARGV[4]
  write_despite_maxmemory(KEYS[1])
  if call('HGET', KEYS[1], shard) ~= replica_of(me) then return { REFUSED, 0, 0, 0 } end
  local state, is_lost = regroup(KEYS[2], service, service, me, ARGV[5])
  if state == DONE then call('HDEL', KEYS[1], shard) end
  return { state, is_lost, 0, 0 }
end

