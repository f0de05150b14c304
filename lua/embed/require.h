// `require` for the files beside a script, in the interpreter and the gk program.
#ifndef GK_EMBED_REQUIRE_H
#define GK_EMBED_REQUIRE_H

#include <lua.h>

// Appends a searcher to package.searchers. `mode` is as for lua_load.
void add_beside_searcher(lua_State *L, const char *mode);

#endif
