// The GEMV of cuda_gemv.cu, which takes the products with one row from cuBLAS.
#pragma once

#include "cuda/cuda.cuh"

bool suits_gemv(const matmul_args &args);
gk_status launch_gemv(queue *q, const matmul_args &args);
