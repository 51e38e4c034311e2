-- What only the dialects need: sharing a group with TypeScript replicas, and looking into their fleet.

local function is_typescript(consumer)
  return consumer.name ~= RELEASED and not replica_of(consumer.name)
end

-- Resets the idle time of our entries, since a TypeScript replica claims what has been idle for long.
-- Returns whether there may be more to reset.
local function reset_idle_times(stream, args)
  local idle, ids = whole(args.claim_idle / 4), {}
  for i, pending in ipairs(pending_entries(stream, args.group, 'IDLE', idle, '-', '+', STEP_ENTRIES, args.consumer)) do
    ids[i] = pending.id
  end
  local count = #ids
  ids[count + 1] = 'JUSTID'
  if count > 0 then call('XCLAIM', stream, args.group, args.consumer, 0, unpack(ids)) end
  return count == STEP_ENTRIES
end

-- A TypeScript replica has no lease. Its entries are claimed one by one, once idle for `claim_idle`.
group_rules.fleet = {}

function group_rules.fleet.inspect(stream, consumer, args, live)
  if is_typescript(consumer) then
    if consumer.pending == 0 then return false, false end
    return #call('XPENDING', stream, args.group, 'IDLE', whole(args.claim_idle), '-', '+', 1, consumer.name) > 0, false
  end
  if consumer.name == args.consumer then return false, reset_idle_times(stream, args) end
  return group_rules.leased.inspect(stream, consumer, args, live)
end

function group_rules.fleet.min_idle(consumer, args)
  return is_typescript(consumer) and whole(args.claim_idle) or 0
end

function ops.group_names(keys)
  local names = {}
  for i, group in ipairs(groups_of(keys.stream)) do names[i] = group.name end
  return names
end

-- Returns the TypeScript consumers that Redis has seen within `claim_idle`.
function ops.typescript_consumers(keys, args)
  local names = {}
  for _, consumer in ipairs(consumers_of(keys.stream, args.group) or {}) do
    if is_typescript(consumer) and consumer.idle < args.claim_idle then names[#names + 1] = consumer.name end
  end
  return names
end

-- Returns the values of one field in a page of the entries after `after`.
function ops.field_values(keys, args)
  local reached, values = false, {}
  for i, entry in ipairs(call('XRANGE', keys.stream, '(' .. args.after, '+', 'COUNT', 256)) do
    reached, values[i] = entry[1], table_of(entry[2])[args.field] or ''
  end
  return named { reached = reached, values = values }
end

-- Makes an entry pending in one group again, and so long idle that Asena's next sweep claims it.
-- Returns whether the group and the entry are still there.
function ops.make_pending(keys, args)
  if not consumers_of(keys.stream, args.group) then return false end
  return #call('XCLAIM', keys.stream, args.group, RELEASED, 0, args.id, 'TIME', 1, 'RETRYCOUNT', 0, 'FORCE', 'JUSTID') > 0
end

