-- Looking into a BunSane or Asena fleet.

-- KEYS: stream.
function ops.groups()
  local names = {}
  for i, group in ipairs(groups_of(KEYS[1])) do names[i] = group.name end
  return names
end

-- The peers' consumers that were lately seen. KEYS: stream. ARGV: group, claim idle.
function ops.peers()
  local names = {}
  for _, consumer in ipairs(consumers_of(KEYS[1], ARGV[2]) or {}) do
    if is_peer(consumer) and consumer.idle < tonumber(ARGV[3]) then names[#names + 1] = consumer.name end
  end
  return names
end

-- One field of a page of entries, and the page's last id. KEYS: stream. ARGV: id, field.
function ops.values_after()
  local last, values = false, {}
  for i, entry in ipairs(call('XRANGE', KEYS[1], '(' .. ARGV[2], '+', 'COUNT', 256)) do
    last, values[i] = entry[1], record_of(entry[2])[ARGV[3]] or ''
  end
  return { last, values }
end

-- Makes an entry pending in one group again, so long idle that the next sweep takes it.
-- KEYS: stream. ARGV: group, id.
function ops.reopen()
  if not consumers_of(KEYS[1], ARGV[2]) then return 0 end
  return #call('XCLAIM', KEYS[1], ARGV[2], RELEASED, 0, ARGV[3], 'TIME', 1, 'RETRYCOUNT', 0, 'FORCE', 'JUSTID')
end

