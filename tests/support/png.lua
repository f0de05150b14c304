-- Reads the PNG files that gk writes, with no help from the library that wrote them: 8 bits a
-- channel, and no interlacing.
local png = {}

-- ---- Inflate (RFC 1951) ----

local function bit_reader(bytes, position)
  local held, count = 0, 0
  -- With no number, it drops the rest of the current byte.
  return function(wanted)
    wanted = wanted or count
    while count < wanted do
      held, count, position = held | bytes:byte(position) << count, count + 8, position + 1
    end
    local value = held & (1 << wanted) - 1
    held, count = held >> wanted, count - wanted
    return value
  end
end

-- Makes a function that reads one symbol, counted from 0, of the canonical code with these lengths.
local function huffman(bits, lengths)
  local symbols, code = {}, 0
  for length = 1, 15 do
    for i, own in ipairs(lengths) do
      if own == length then
        symbols[1 << length | code], code = i - 1, code + 1
      end
    end
    code = code << 1
  end
  return function()
    local key = 1
    repeat
      key = key << 1 | bits(1)
    until symbols[key]
    return symbols[key]
  end
end

local function extend(list, count, value)
  for _ = 1, count do
    list[#list + 1] = value
  end
  return list
end

local function fixed_codes(bits)
  local lengths = extend(extend(extend(extend({}, 144, 8), 112, 9), 24, 7), 8, 8)
  return huffman(bits, lengths), huffman(bits, extend({}, 30, 5))
end

local ORDER = { 16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15 }

local function dynamic_codes(bits)
  local literals, distances, first = bits(5) + 257, bits(5) + 1, extend({}, 19, 0)
  for i = 1, bits(4) + 4 do
    first[ORDER[i] + 1] = bits(3)
  end
  local next_length, lengths = huffman(bits, first), {}
  while #lengths < literals + distances do
    local symbol = next_length()
    if symbol == 16 then
      extend(lengths, bits(2) + 3, lengths[#lengths])
    elseif symbol > 16 then
      extend(lengths, symbol == 17 and bits(3) + 3 or bits(7) + 11, 0)
    else
      extend(lengths, 1, symbol)
    end
  end
  return huffman(bits, table.move(lengths, 1, literals, 1, {})),
    huffman(bits, table.move(lengths, literals + 1, #lengths, 1, {}))
end

-- Lengths and distances come in classes of `group` codes, each class with one more extra bit.
local function widened(bits, code, group)
  local extra = math.max(code // group - 1, 0)
  return (extra > 0 and group + code % group << extra or code) + bits(extra)
end

local function inflate(bytes)
  local bits, out = bit_reader(bytes, 3), {}
  repeat
    local is_last, kind = bits(1) == 1, bits(2)
    if kind == 0 then
      bits()
      for _ = 1, bits(32) & 0xFFFF do
        out[#out + 1] = bits(8)
      end
    else
      local literal, distance = (kind == 1 and fixed_codes or dynamic_codes)(bits)
      for symbol in literal do
        if symbol == 256 then
          break
        elseif symbol < 256 then
          out[#out + 1] = symbol
        else
          local length = symbol == 285 and 258 or widened(bits, symbol - 257, 4) + 3
          local back = widened(bits, distance(), 2)
          for _ = 1, length do
            out[#out + 1] = out[#out - back]
          end
        end
      end
    end
  until is_last
  return out
end

-- ---- PNG ----

local function predicted(filter, left, up, corner)
  if filter < 4 then
    return filter == 1 and left or filter == 2 and up or filter == 3 and (left + up) // 2 or 0
  end
  local a, b, c = math.abs(up - corner), math.abs(left - corner), math.abs(left + up - 2 * corner)
  return a <= b and a <= c and left or b <= c and up or corner
end

local CHANNELS = { [0] = 1, [2] = 3, [6] = 4 }

-- Returns width, height and channels.
function png.size(bytes)
  assert(bytes:sub(1, 16) == "\x89PNG\r\n\26\n\0\0\0\13IHDR")
  local width, height, depth, color_type = string.unpack(">I4I4BB", bytes, 17)
  assert(depth == 8)
  return width, height, CHANNELS[color_type]
end

-- The rows of pixels, each pixel as its channels in hex, such as "ff00ff".
function png.pixels(bytes)
  local width, height, channels = png.size(bytes)
  local packed, position = {}, 9
  while position <= #bytes do
    local length, name = string.unpack(">I4c4", bytes, position)
    packed[#packed + 1] = name == "IDAT" and bytes:sub(position + 8, position + 7 + length) or nil
    position = position + length + 12
  end
  local data, rows, above = inflate(table.concat(packed)), {}, {}
  for y = 1, height do
    local start, line = (y - 1) * (width * channels + 1) + 1, {}
    rows[y] = extend({}, width, "")
    for i = 1, width * channels do
      local guess =
        predicted(data[start], line[i - channels] or 0, above[i] or 0, above[i - channels] or 0)
      line[i] = (data[start + i] + guess) % 256
      local x = (i - 1) // channels + 1
      rows[y][x] = rows[y][x] .. ("%02x"):format(line[i])
    end
    above = line
  end
  return rows
end

return png
