// What the bindings of the GEMMs and the expert layers need from routing.c.
#ifndef GK_BIND_OPS_ROUTING_H
#define GK_BIND_OPS_ROUTING_H

#include "bind/bind.h"

extern const handle_kind GROUPS_HANDLE;

const gk_groups *arg_groups(call *c, int index, const char *name);

// Each reads the options of its list, which lie on the stack from `first` on.
#define ROUTE_KEYS "gate", "choice_bias", "expert_groups", "top_groups", "scale"
enum { ROUTE_KEY_COUNT = 5 };
gk_route_options arg_route_options(call *c, int first);

gk_swiglu_options arg_swiglu_options(call *c, int first, const char *const keys[3]);

#endif
