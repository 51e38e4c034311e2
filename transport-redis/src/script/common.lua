local ops = {}
local call, pcall_redis = redis.call, redis.pcall

-- The consumer that holds entries which no replica works on.
local RELEASED = 'released'

local function now_millis()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function whole(number)
  return string.format('%.0f', number)
end

local function record_of(list)
  local record = {}
  for i = 1, #list, 2 do record[list[i]] = list[i + 1] end
  return record
end

-- At maxmemory a script may go on writing once it has written. Settling and leasing are what
-- frees memory, so they begin with a write that changes nothing and is never refused.
local function write_despite_maxmemory(hash)
  call('HDEL', hash, '')
end

local function groups_of(stream)
  local groups = {}
  if call('EXISTS', stream) == 1 then
    for i, group in ipairs(call('XINFO', 'GROUPS', stream)) do groups[i] = record_of(group) end
  end
  return groups
end

-- A shard's group is named `service@consumer` while a replica owns the shard.
local function service_of(group)
  return string.match(group.name, '^[^@]*')
end

local function group_of(stream, service)
  for _, group in ipairs(groups_of(stream)) do
    if service_of(group) == service then return group end
  end
end

-- Reads a hash from replica to the end of its lease, which is negative while it stops.
local function live_replicas(hash, now)
  local live, expired = {}, {}
  for replica, ends in pairs(record_of(call('HGETALL', hash))) do
    ends = tonumber(ends)
    if math.abs(ends) > now then live[replica] = ends else expired[#expired + 1] = replica end
  end
  return live, expired
end

-- Renews one replica and forgets the dead. Returns the live, the dead, and whether it was live.
local function renew(hash, replica, ends, now)
  local live, expired = live_replicas(hash, now)
  local was_live = live[replica] and 1 or 0
  for _, dead in ipairs(expired) do call('HDEL', hash, dead) end
  live[replica] = ends
  call('HSET', hash, replica, whole(ends))
  local latest = 0
  for _, other in pairs(live) do latest = math.max(latest, math.abs(other)) end
  call('PEXPIREAT', hash, whole(latest))
  return live, expired, was_live
end

