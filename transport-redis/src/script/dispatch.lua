-- Runs the operation that ARGV[1] names. ARGV[2] has `name:kind:count` for each of its keys and
-- arguments, whose values follow in KEYS and in the rest of ARGV. `Call` in mod.rs writes all this.

local function slice(list, first, count)
  local items = {}
  for i = 1, count do items[i] = list[first + i - 1] end
  return items
end

local keys, args, next_key, next_value = {}, {}, 1, 3
for name, kind, count in string.gmatch(ARGV[2], '([%w_]+):(%a+):(%d+)') do
  count = tonumber(count)
  if kind == 'key' or kind == 'keys' then
    keys[name] = kind == 'key' and KEYS[next_key] or slice(KEYS, next_key, count)
    next_key = next_key + count
  else
    if kind == 'list' then
      args[name] = slice(ARGV, next_value, count)
    elseif kind == 'number' then
      args[name] = tonumber(ARGV[next_value])
    elseif kind == 'flag' then
      args[name] = ARGV[next_value] == '1'
    else
      args[name] = ARGV[next_value]
    end
    next_value = next_value + count
  end
end
return ops[ARGV[1]](keys, args)
