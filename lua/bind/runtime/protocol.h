// The parts of `backward`, for ops whose results or gradients are lists.
#ifndef GK_BIND_RUNTIME_PROTOCOL_H
#define GK_BIND_RUNTIME_PROTOCOL_H

#include "bind/bind.h"

// The ctx at `index`, which must come from the op that the call is named for.
const gk_saved *arg_saved(call *c, int index);

// Whether this argument is the ctx that trails in f(op.forward(x)) (arity.c).
bool is_ctx(lua_State *L, int index);

// backward(ctx, dy) and, as variant 1, backward_into(ctx, dy, ...), with a request per gradient. If
// the op has optional results, dy may be an array that has their gradients too.
int usual_backward(call *c, const gk_saved *saved, int most_requests);

// Gives the op that they are named for its own backward and backward_into.
void replace_backward(lua_State *L, int table, const binding pair[2]);

// Pushes a userdata that holds the tensors of the array at `index`, which keeps them alive.
const gk_tensor **arg_tensor_list(call *c, int index, const char *name, int *count);

// What becomes of one gradient: it is added to a tensor, skipped (false) or returned (nil).
gk_grad arg_gradient_request(call *c, int index);

// Pushes a userdata that holds `count` requests, each for a new tensor.
gk_grad *push_gradient_list(call *c, int count);

// Runs the backward pass, and pushes each new gradient, or nil where there is none.
void push_gradients(call *c, const gk_saved *saved, const gk_tensor *const *dy, int dy_count,
                    gk_grad *grads);

#endif
