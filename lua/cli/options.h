// The command line of the gk program.
#ifndef GK_CLI_OPTIONS_H
#define GK_CLI_OPTIONS_H

#include <stdbool.h>
#include <stdio.h>

typedef enum {
  FLAG_EXECUTE,
  FLAG_REQUIRE,
  FLAG_INTERACTIVE,
  FLAG_WARNINGS,
  FLAG_NO_ENVIRONMENT,
  FLAG_DEVICE,
  FLAG_VERSION,
  FLAG_INFO,
  FLAG_HELP,
} flag_kind;

typedef struct {
  flag_kind kind;
  const char *value;  // NULL for a flag that takes none
} flag;

typedef struct {
  int argc;
  char **argv;
  int script;  // its position in argv; argc if there is none
  bool script_is_stdin;
  int flag_count;
  flag *flags;  // in the order given
} command_line;

// On false, it has printed what is wrong. Either way, the caller frees `out->flags`.
bool parse_command_line(int argc, char **argv, command_line *out);

// The last flag of this kind, or NULL.
const flag *find_flag(const command_line *line, flag_kind kind);

void print_usage(FILE *stream);

#endif
