-- Views with a backward pass, stacking, flipping, padding and triangles.
local gk = require("gk")
local inputs = require("support.inputs")
local references = require("support.references")

local randn = inputs.randn

-- The tensor of this shape that holds x's element at from(position), or else `filler`.
local function moved(x, shape, from, filler)
  local at = references.reader(x)
  return references.tabulate(shape, function(position)
    return at(from(position)) or filler
  end)
end

local REFERENCES = {}

function REFERENCES.stack(parts, axis)
  local shape = parts[1]:shape()
  table.insert(shape, axis, 1)
  return gk.cat({ parts[1]:reshape(shape), parts[2]:reshape(shape) }, axis)
end

function REFERENCES.split(x, sizes, axis)
  return { x:narrow(axis, 1, sizes[1]), x:narrow(axis, sizes[1] + 1, sizes[2]) }
end

function REFERENCES.flip(x, axes)
  return moved(x, x:shape(), function(position)
    for _, axis in ipairs(axes) do
      position[axis] = x:size(axis) + 1 - position[axis]
    end
    return position
  end)
end

function REFERENCES.pad(x, widths, options)
  local shape = { x:size(1) + widths[3] + widths[4], x:size(2) + widths[1] + widths[2] }
  return moved(x, shape, function(position)
    return { position[1] - widths[3], position[2] - widths[1] }
  end, options.value)
end

for name, sign in pairs({ tril = 1, triu = -1 }) do
  REFERENCES[name] = function(x, diagonal)
    return moved(x, x:shape(), function(p)
      return sign * (p[#p] - p[#p - 1] - diagonal) <= 0 and p or { 0 }
    end, 0)
  end
end

function REFERENCES.t(x)
  return x:transpose(1, 2)
end

return function(case)
  local function small(names, arguments, reference)
    for name in names:gmatch("%S+") do
      local options = { small = true, reference = reference or REFERENCES[name], family = "dense" }
      case(name, arguments, options)
    end
  end
  local x, cube = randn({ 3, 4 }), randn({ 2, 3, 5 })
  small("stack", { { x, x }, 2 })
  small("split", { x, { 1, 3 }, 2 })
  small("t", { x })
  small("flip", { cube, { 1, 3 } })
  small("pad", { x, { 2, -1, 0, 1 }, { value = 7 } })
  small("tril triu", { cube, 1 })
  small("slice", { cube, { -1, {}, { 2, 5, 2 } } }, function(t)
    return t[2]:index_select(2, { 1, 3 })
  end)
  small("squeeze", { randn({ 3, 1, 4 }), 2 }, function(t)
    return t:reshape({ 3, 4 })
  end)
  small("unsqueeze", { x, -1 }, function(t)
    return t:reshape({ 3, 4, 1 })
  end)

  local words = inputs.whole(100, { 48, 80 })
  local function of_words(name, arguments)
    case(name, arguments, { dtypes = inputs.WORDS, reference = REFERENCES[name], family = "dense" })
  end
  of_words("flip", { words, { 1 } })
  of_words("flip", { words, { 1, 2 } })
  of_words("flip", { inputs.view(words, "t"), { 1 } })
  of_words("flip", { inputs.view(words, "t"), { 2 } })
  of_words("pad", { words, { 16, 3, -2, 1 }, { value = 7 } })
  of_words("tril", { words, -3 })
end
