-- Helpers for the operations, which the other files add to `ops`.

local ops = {}
local call, pcall_redis = redis.call, redis.pcall

-- The consumer that holds entries which no replica works on.
local RELEASED = 'released'

-- A script blocks Redis, so each call does at most this much, and says if there is more.
local STEP_ENTRIES, STEP_BYTES = 500, 4 * 1024 * 1024

-- An id above that of any entry.
local END = '9007199254740991-0'

local function now_millis()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Writes a number without an exponent, as Redis wants it.
local function whole(number)
  return string.format('%.0f', number)
end

-- Reads a reply that has names and values in turn.
local function table_of(list)
  local values = {}
  for i = 1, #list, 2 do values[list[i]] = list[i + 1] end
  return values
end

-- Turns a table of results into such a reply. Redis would drop the names of a plain table.
local function named(results)
  local list = {}
  for name, value in pairs(results) do
    list[#list + 1] = name
    list[#list + 1] = value
  end
  return list
end

local function split_id(id)
  local millis, sequence = string.match(id, '(%d+)-(%d+)')
  return tonumber(millis), tonumber(sequence)
end

local function is_before(a, b)
  local a_millis, a_sequence = split_id(a)
  local b_millis, b_sequence = split_id(b)
  return a_millis < b_millis or (a_millis == b_millis and a_sequence < b_sequence)
end

local function earlier_id(a, b)
  return is_before(a, b) and a or b
end

local function later_id(a, b)
  return is_before(a, b) and b or a
end

-- Redis gives an entry as its id and the list of its fields and values.
local function bytes_in(entry)
  local bytes = 0
  for _, field in ipairs(entry[2]) do bytes = bytes + #field end
  return bytes
end

-- Gives `visit` one step's entries, a page at a time, from after the id `after` up to `last`.
-- Returns the last id that it saw, or false if there was no entry.
local function walk(stream, after, last, visit)
  local entries, bytes, seen = 0, 0, false
  while entries < STEP_ENTRIES and bytes < STEP_BYTES do
    -- Pages start small, since one entry may hold megabytes.
    local page = call('XRANGE', stream, '(' .. (seen or after), last, 'COUNT', math.min(entries + 1, 32))
    if #page == 0 then break end
    visit(page)
    for _, entry in ipairs(page) do bytes = bytes + bytes_in(entry) end
    entries, seen = entries + #page, page[#page][1]
  end
  return seen
end

-- At maxmemory a script may go on writing once it has written. Settling and leasing are what
-- frees memory, so they begin with a write that changes nothing and is never refused.
local function write_despite_maxmemory(hash)
  call('HDEL', hash, '')
end

-- A volatile-* policy evicts keys that have a TTL, and release 0.1.0 set some.
local function remove_ttl(key)
  local year, ttl = 365 * 24 * 3600 * 1000, call('PTTL', key)
  if ttl < 0 or ttl > year then return end
  -- For a user that may not run PERSIST, the key must at least not expire.
  if type(pcall_redis('PERSIST', key)) == 'table' then call('PEXPIRE', key, whole(100 * year)) end
end

local function pending_entry(reply)
  return { id = reply[1], consumer = reply[2], idle = reply[3], deliveries = reply[4] }
end

-- Runs XPENDING with these arguments.
local function pending_entries(...)
  local entries = call('XPENDING', ...)
  for i, reply in ipairs(entries) do entries[i] = pending_entry(reply) end
  return entries
end

local function oldest_pending_id(stream, group)
  return call('XPENDING', stream, group)[2]
end

-- The field of the `progress` hash that has an entry's record.
local function progress_field(stream, id)
  return stream .. ' ' .. id
end

local function groups_of(stream)
  local groups = {}
  if call('EXISTS', stream) == 1 then
    for i, group in ipairs(call('XINFO', 'GROUPS', stream)) do groups[i] = table_of(group) end
  end
  return groups
end

-- A shard's group is named `service@consumer` while a replica owns the shard.
local function service_of(group_name)
  return string.match(group_name, '^(.*)@pr%-%x+%-%d+$') or group_name
end

-- A service has one group on a stream, or more while a shard changes hands.
local function groups_of_service(stream, service)
  local groups = {}
  for _, group in ipairs(groups_of(stream)) do
    if service_of(group.name) == service then groups[#groups + 1] = group end
  end
  return groups
end

-- The last id that any of the groups has read.
local function position_of(groups)
  local position = '0-0'
  for _, group in ipairs(groups) do position = later_id(position, group['last-delivered-id']) end
  return position
end

-- Reads a hash that has the end of each replica's lease. The time is negative while the replica stops.
-- Returns a table of the live replicas, and a list of the expired ones.
local function live_replicas(hash, now)
  local live, expired = {}, {}
  for replica, ends in pairs(table_of(call('HGETALL', hash))) do
    ends = tonumber(ends)
    if math.abs(ends) > now then live[replica] = ends else expired[#expired + 1] = replica end
  end
  return live, expired
end

local function has_live_replica(hash)
  return next((live_replicas(hash, now_millis()))) ~= nil
end

-- Renews one replica and removes the expired ones. Returns the live replicas, and whether this one
-- was live before.
local function renew_replica(hash, replica, ends, now)
  local live, expired = live_replicas(hash, now)
  local was_live = live[replica] ~= nil
  for _, dead in ipairs(expired) do call('HDEL', hash, dead) end
  live[replica] = ends
  call('HSET', hash, replica, whole(ends))
  remove_ttl(hash)
  return live, was_live
end

