// What the Lua parts that draw need to know: the terminal, the time, and whose turn it is to speak.
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "bind/bind.h"

// The columns and lines of the terminal that takes the standard output, or nothing.
static int terminal_size(call *c) {
  struct winsize size;
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_col == 0) return 0;
  lua_pushinteger(c->L, size.ws_col);
  lua_pushinteger(c->L, size.ws_row);
  return 2;
}

// The columns of the terminal that takes the standard error, if it can redraw a line; else nothing.
static int status_columns(call *c) {
  const char *kind = getenv("TERM");
  if (!isatty(STDERR_FILENO) || (kind && strcmp(kind, "dumb") == 0)) return 0;
  struct winsize size;
  bool has_size = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  lua_pushinteger(c->L, has_size ? size.ws_col : 80);
  return 1;
}

// Seconds that never run backwards. Lua's own clocks count processor time, or whole seconds.
static int wall_clock(call *c) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  lua_pushnumber(c->L, (double)now.tv_sec + 1e-9 * (double)now.tv_nsec);
  return 1;
}

// Unlike gk.dist.rank, it never joins a job, which would wait for the other ranks.
static int is_first_rank(call *c) {
  gk_dist_info place = {0};
  if (gk_dist_is_joined(c->cx)) CORE(c, gk_dist_join(c->cx, &place));
  lua_pushboolean(c->L, place.rank == 0);
  return 1;
}

void open_terminal(const tables *t) {
  static const binding functions[] = {
      {"terminal_size", terminal_size},
      {"status_columns", status_columns},
      {"wall_clock", wall_clock},
      {"is_first_rank", is_first_rank},
      {0},
  };
  add_functions(t->L, t->internal, functions);
}
