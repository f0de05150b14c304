-- Samples for one rank's collectives.
local common = require("misuse.samples.common")

local add, add_under, given = common.add, common.add_under, common.given
local x, row, parameters = common.x, common.row, common.parameters

add_under("gk.dist", "rank size local_rank barrier transport", given())
add_under("gk.dist", "broadcast broadcast_ all_reduce all_gather", given(x))
add_under("gk.dist", "average_gradients broadcast_parameters", given(parameters))
add("gk.dist.all_reduce_", given({ x, row }))
add("gk.dist.all_to_all", given(x, { 3 }))
add("gk.dist.share", given(5, 0))
add("gk.dist.gather_state", given({ w = x }))
