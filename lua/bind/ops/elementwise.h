// What the dense and the sparse elementwise bindings share.
#ifndef GK_BIND_OPS_ELEMENTWISE_H
#define GK_BIND_OPS_ELEMENTWISE_H

#include "bind/bind.h"

// Reads what follows the operand of a unary op, and gives the op that it selects.
gk_unary_op arg_unary_op(call *c);

// The binding of the binary ops of gk.sparse.
int sparse_binary(call *c);

#endif
