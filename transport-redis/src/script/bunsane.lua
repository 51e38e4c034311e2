-- What only BunSane's inbox needs: letting calls pass its events, and giving entries back to BunSane.

-- An event can have this text in its payload, so the answer is not certain.
local function may_be_call(entry)
  return string.find(table_of(entry[2]).data or '', '"kind"%s*:%s*"rpc_request"') ~= nil
end

-- The last id that the group has read, or nil if there is no such group.
local function read_up_to(stream, group)
  local groups = groups_of_service(stream, group)
  return #groups > 0 and position_of(groups) or nil
end

-- Looks for calls in one step of the unread entries after `after`.
function ops.find_calls(keys, args)
  local position, entries = read_up_to(keys.stream, args.group), {}
  local reached = position ~= nil and walk(keys.stream, later_id(position, args.after), '+', function(page)
    for _, entry in ipairs(page) do
      if may_be_call(entry) then entries[#entries + 1] = entry end
    end
  end)
  return named { reached = reached, entries = entries }
end

local function move_entry(entry, from, to)
  -- Deleting comes first, so that the write is allowed at maxmemory.
  call('XDEL', from, entry[1])
  call('XADD', to, '*', 'data', table_of(entry[2]).data or '')
end

-- Moves a call to the stream `to`, unless a replica has read or moved it meanwhile.
function ops.move_call(keys, args)
  local position, entry = read_up_to(keys.stream, args.group), call('XRANGE', keys.stream, args.id, args.id)[1]
  if entry and position and is_before(position, args.id) then move_entry(entry, keys.stream, keys.to) end
  return true
end

-- Does one step of moving unanswered calls back to the inbox. Returns whether there may be more.
local function return_calls(streams, inbox, group)
  for _, stream in ipairs(streams) do
    local position = read_up_to(stream, group)
    local reached = position and walk(stream, '0-0', '+', function(page)
      for _, entry in ipairs(page) do
        local is_open = is_before(position, entry[1]) or call('XACK', stream, group, entry[1]) == 1
        if is_open then move_entry(entry, stream, inbox) else call('XDEL', stream, entry[1]) end
      end
    end)
    if reached then return true end
  end
  return false
end

-- This field of the `progress` hash has `ID DELIVERIES ` for each entry with a history that the group
-- was moved back over. The entry's record stays in its own field.
local function history_field(stream)
  return progress_field(stream, 'handed-back')
end

-- Makes the entry, the last that the group has read, new again. It keeps its id and its place in line.
local function move_group_back(keys, group, pending, has_history)
  local stream, field = keys.stream, history_field(keys.stream)
  if has_history then
    local others = call('HGET', keys.progress, field) or ''
    call('HSET', keys.progress, field, pending.id .. ' ' .. whole(pending.deliveries) .. ' ' .. others)
  end
  local before = call('XREVRANGE', stream, '(' .. pending.id, '-', 'COUNT', 1)[1]
  call('XACK', stream, group, pending.id)
  call('XGROUP', 'SETID', stream, group, before and before[1] or '0-0')
end

-- Replaces a pending entry with a copy at the end, which carries its id and history. Returns its bytes.
local function copy_to_end(keys, group, pending)
  local stream, id, field = keys.stream, pending.id, progress_field(keys.stream, pending.id)
  local entry = call('XRANGE', stream, id, id)[1]
  if entry then
    local fields = table_of(entry[2])
    local takeovers = (tonumber(fields.postroad_takeovers) or 0) + math.max(pending.deliveries, 1) - 1
    call('XADD', stream, '*', 'data', fields.data or '', 'postroad_id', fields.postroad_id or id,
      'postroad_record', call('HGET', keys.progress, field) or fields.postroad_record or '',
      'postroad_takeovers', whole(takeovers))
  end
  call('XACK', stream, group, id)
  call('HDEL', keys.progress, field)
  return entry and bytes_in(entry) or 0
end

-- BunSane reads only entries that are new to its group, so the last of our replicas to stop makes
-- the released ones new again. This does one step, and returns whether there is more to do.
function ops.hand_back(keys, args)
  local stream, group = keys.stream, args.group
  if has_live_replica(keys.replicas) or not consumers_of(stream, group) then return false end
  write_despite_maxmemory(keys.progress)
  -- Our next replica must be able to take back, in one step, all up to the last entry with a history.
  local are_few = #call('XPENDING', stream, group, '-', '+', STEP_ENTRIES + 1, RELEASED) <= STEP_ENTRIES
  local bytes = 0
  for _ = 1, STEP_ENTRIES do
    local oldest = pending_entries(stream, group, '-', '+', 1, RELEASED)[1]
    if not oldest then return return_calls(keys.calls, stream, group) end
    local last = call('XREVRANGE', stream, read_up_to(stream, group), oldest.id, 'COUNT', 1)[1]
    local pending = last and pending_entries(stream, group, last[1], last[1], 1)[1]
    local is_released = pending and pending.consumer == RELEASED
    local has_history = is_released
      and (pending.deliveries > 1 or call('HEXISTS', keys.progress, progress_field(stream, pending.id)) == 1)
    if is_released and (are_few or not has_history) then
      move_group_back(keys, group, pending, has_history)
    elseif last and not pending and may_be_call(last) then
      -- It is settled, and would run again if the group were moved back over it.
      call('XDEL', stream, last[1])
    else
      bytes = bytes + copy_to_end(keys, group, oldest)
    end
    bytes = bytes + (last and bytes_in(last) or 0)
    if bytes >= STEP_BYTES then break end
  end
  return true
end

-- Undoes `hand_back` as far as the last entry with a history, since only a claim brings that history
-- along. The records of what BunSane has read meanwhile are deleted.
function group_rules.fleet.prepare(stream, progress, group)
  local histories = call('HGET', progress, history_field(stream))
  if not histories then return end
  local deliveries, last = {}, '0-0'
  for id, count in string.gmatch(histories, '(%d+%-%d+) (%d+)') do
    deliveries[id], last = count, later_id(last, id)
  end
  local position = read_up_to(stream, group)
  local unread = position and call('XRANGE', stream, '(' .. position, last, 'COUNT', STEP_ENTRIES) or {}
  for _, entry in ipairs(unread) do
    position = entry[1]
    call('XCLAIM', stream, group, RELEASED, 0, position, 'RETRYCOUNT', deliveries[position] or 1, 'FORCE', 'JUSTID')
    deliveries[position] = nil
  end
  if #unread > 0 then call('XGROUP', 'SETID', stream, group, position) end
  for id in pairs(deliveries) do call('HDEL', progress, progress_field(stream, id)) end
  call('HDEL', progress, history_field(stream))
end

