// Lua source from memory, for the interpreter and the gk program.
#ifndef GK_EMBED_SOURCE_H
#define GK_EMBED_SOURCE_H

#include <lauxlib.h>
#include <string.h>

// The length of a byte order mark and a "#!" line, less its newline, which keeps the line numbers.
static inline size_t preamble_length(const char *text, size_t length) {
  size_t start = length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
  if (length - start >= 2 && memcmp(text + start, "#!", 2) == 0) {
    while (start < length && text[start] != '\n') start++;
  }
  return start;
}

// luaL_loadbufferx, but it skips the preamble, as luaL_loadfilex does.
static inline int load_source(lua_State *L, const char *text, size_t length, const char *name,
                              const char *mode) {
  size_t start = preamble_length(text, length);
  return luaL_loadbufferx(L, text + start, length - start, name, mode);
}

#endif
