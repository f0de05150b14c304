// The compiled forms of the tile pipeline. They are in two files, which build side by side.
#pragma once

#include "cuda/hopper/pipeline.cuh"

gk_status launch_plain(queue *q, const plan &p);
gk_status launch_gathering(queue *q, const plan &p);
