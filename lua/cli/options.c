// One table of flags serves both the parser and the help text.
#include "options.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
  flag_kind kind;
  const char *name, *alias;
  const char *value;  // its name in the help; NULL if the flag takes none
  const char *help;
} flag_rule;

static const flag_rule RULES[] = {
    {FLAG_EXECUTE, "-e", NULL, "CODE", "run CODE before the script; may be repeated"},
    {FLAG_REQUIRE, "-l", NULL, "[G=]MOD", "require MOD into the global G, or MOD"},
    {FLAG_INTERACTIVE, "-i", NULL, NULL, "enter the REPL after the script"},
    {FLAG_WARNINGS, "-W", NULL, NULL, "turn warnings on"},
    {FLAG_NO_ENVIRONMENT, "-E", NULL, NULL, "ignore LUA_INIT, LUA_PATH and LUA_CPATH"},
    {FLAG_DEVICE, "--device", NULL, "NAME", "the default device: cpu, cuda or cuda:N"},
    {FLAG_VERSION, "--version", "-v", NULL, "print the version"},
    {FLAG_INFO, "--info", NULL, NULL, "print the version, the devices and the libraries"},
    {FLAG_HELP, "--help", "-h", NULL, "print this text and exit"},
    {0},
};

void print_usage(FILE *stream) {
  fputs("usage: gk [options] [script.lua [arguments]]\n\n", stream);
  fputs("Runs Lua 5.4 with the gk module in the global `gk`.\n", stream);
  fputs("With nothing to run, it starts a REPL on a terminal, or else runs its input.\n\n", stream);
  for (const flag_rule *rule = RULES; rule->name; rule++) {
    char form[32];
    snprintf(form, sizeof form, "%s%s%s %s", rule->alias ? rule->alias : "",
             rule->alias ? ", " : "", rule->name, rule->value ? rule->value : "");
    fprintf(stream, "  %-16s%s\n", form, rule->help);
  }
  fprintf(stream, "  %-16s%s\n", "-", "the script is standard input");
  fprintf(stream, "  %-16s%s\n\n", "--", "the next word is the script, even if it starts with -");
  fputs("Without --device, GK_DEVICE decides; without that, the GPU if there is one.\n", stream);
}

// Whether `word` is this flag. A value joined to it, as in -eCODE or --device=cpu, goes to `value`.
static bool matches(const flag_rule *rule, const char *word, const char **value) {
  if (strcmp(word, rule->name) == 0 || (rule->alias && strcmp(word, rule->alias) == 0)) return true;
  size_t length = strlen(rule->name);
  bool is_long = rule->name[1] == '-';
  if (!rule->value || strncmp(word, rule->name, length) != 0) return false;
  if (is_long && word[length] != '=') return false;
  *value = word + length + is_long;
  return true;
}

static bool complain(const char *word, const char *problem) {
  fprintf(stderr, "gk: %s %s; see gk --help\n", word, problem);
  return false;
}

// Takes the flag at `line->script`, and moves that past it.
static bool take_flag(command_line *line) {
  const char *word = line->argv[line->script++], *value = NULL;
  const flag_rule *rule = RULES;
  while (rule->name && !matches(rule, word, &value)) rule++;
  if (!rule->name) return complain(word, "is not an option");
  if (rule->value && !value) {
    if (line->script == line->argc) return complain(word, "needs a value");
    value = line->argv[line->script++];
  }
  line->flags[line->flag_count++] = (flag){rule->kind, value};
  return true;
}

bool parse_command_line(int argc, char **argv, command_line *out) {
  *out = (command_line){argc, argv, .script = argc > 0};
  out->flags = calloc((size_t)argc + 1, sizeof *out->flags);
  if (!out->flags) return complain("the command line", "does not fit in memory");
  while (out->script < argc && argv[out->script][0] == '-') {
    if (strcmp(argv[out->script], "--") == 0) {
      out->script++;
      break;
    }
    out->script_is_stdin = strcmp(argv[out->script], "-") == 0;
    if (out->script_is_stdin) break;
    if (!take_flag(out)) return false;
  }
  return true;
}

const flag *find_flag(const command_line *line, flag_kind kind) {
  for (int i = line->flag_count - 1; i >= 0; i--) {
    if (line->flags[i].kind == kind) return &line->flags[i];
  }
  return NULL;
}
