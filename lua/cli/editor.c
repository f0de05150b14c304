// libedit, with keys for completion, Ctrl-C and bracketed pastes.
#include "editor.h"

#include <errno.h>
#include <histedit.h>
#include <lauxlib.h>
#include <locale.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

#define EDITOR "gk.Editor"

enum { SELF = 1, PROMPT, COMPLETE };  // the arguments of editor:read

typedef struct {
  EditLine *line;
  History *history;
  bool marks_pastes;  // whether the terminal can be asked to
  // For the editor:read that is under way:
  lua_State *L;
  const char *prompt;
  bool cancelled;
} editor;

static editor *editor_of(EditLine *line) {
  void *data = NULL;
  el_get(line, EL_CLIENTDATA, &data);
  return data;
}

static char *prompt(EditLine *line) {
  return (char *)editor_of(line)->prompt;
}

// ---- Keys ----

// No Lua error may unwind through libedit, so Tab does its work under lua_pcall.
static int insert_completion(lua_State *L) {
  EditLine *line = lua_touserdata(L, 1);
  const LineInfo *text = el_line(line);
  lua_pushlstring(L, text->buffer, (size_t)(text->cursor - text->buffer));
  lua_pushlstring(L, text->cursor, (size_t)(text->lastchar - text->cursor));
  lua_call(L, 2, 2);
  el_insertstr(line, luaL_checkstring(L, -2));
  if (lua_isstring(L, -1)) {
    printf("\n%s\n", lua_tostring(L, -1));
    el_set(line, EL_REFRESH);
  }
  return 0;
}

static unsigned char complete(EditLine *line, wint_t key) {
  lua_State *L = editor_of(line)->L;
  lua_pushcfunction(L, insert_completion);
  lua_pushlightuserdata(L, line);
  lua_pushvalue(L, COMPLETE);
  int status = lua_pcall(L, 2, 0, 0);
  lua_settop(L, COMPLETE);
  return status == LUA_OK ? CC_REFRESH : CC_ERROR;
}

static unsigned char cancel(EditLine *line, wint_t key) {
  const LineInfoW *text = el_wline(line);
  if (text->cursor < text->lastchar) {  // the next prompt must come below all of the text
    el_cursor(line, (int)(text->lastchar - text->cursor));
    el_wpush(line, L"\003");
    return CC_CURSOR;
  }
  editor_of(line)->cancelled = true;
  return CC_EOF;
}

// Inserts what comes before the closing mark as plain text: its tabs and line ends are not keys.
static unsigned char paste(EditLine *line, wint_t key) {
  static const wchar_t END[] = L"\033[201~";
  const int length = (int)wcslen(END);
  wchar_t c = 0, line_end = 0;
  int matched = 0;
  while (matched < length && el_wgetc(line, &c) == 1) {
    bool ends_line = c == L'\r' || c == L'\n';
    bool ends_pair = ends_line && line_end && c != line_end;  // the terminal may swap CR and LF
    line_end = ends_line && !ends_pair ? c : 0;
    if (!ends_pair) el_winsertstr(line, (wchar_t[]){ends_line ? L'\n' : c, 0});
    matched = c == END[matched] ? matched + 1 : c == END[0];
  }
  el_deletestr(line, matched);
  return CC_REFRESH;
}

static void bind_keys(EditLine *line) {
  static const wchar_t *const KEYS[][2] = {
      {L"^I", L"gk-complete"},         {L"^C", L"gk-cancel"},
      {L"\\e[200~", L"gk-paste"},      {L"^R", L"em-inc-search-prev"},
      {L"^W", L"ed-delete-prev-word"}, {L"\\e[3~", L"ed-delete-next-char"},
      {L"\\e[1;5C", L"em-next-word"},  {L"\\e[1;5D", L"ed-prev-word"},
  };
  el_wset(line, EL_ADDFN, L"gk-complete", L"Complete a name", complete);
  el_wset(line, EL_ADDFN, L"gk-cancel", L"Drop the entry", cancel);
  el_wset(line, EL_ADDFN, L"gk-paste", L"Insert a bracketed paste", paste);
  for (size_t i = 0; i < sizeof KEYS / sizeof *KEYS; i++) {
    el_wset(line, EL_BIND, KEYS[i][0], KEYS[i][1], NULL);
  }
  // While editing, Ctrl-C is a key: a signal that came between two reads would go unseen.
  el_wset(line, EL_SETTY, L"-d", L"-intr", NULL);
}

// ---- The Lua object ----

static int read_text(lua_State *L) {
  editor *e = luaL_checkudata(L, SELF, EDITOR);
  e->prompt = luaL_checkstring(L, PROMPT);
  lua_settop(L, COMPLETE);
  e->L = L;
  e->cancelled = false;
  el_set(e->line, EL_PREP_TERM, 1);  // before the prompt invites keys
  if (e->marks_pastes) fputs("\033[?2004h", stdout);
  int count = 0;
  const char *text = el_gets(e->line, &count);
  bool cancelled = e->cancelled || (count < 0 && errno == EINTR);
  if (e->marks_pastes) fputs("\033[?2004l", stdout);
  if (!text) puts(cancelled ? "^C" : "");
  fflush(stdout);
  if (text) {
    size_t length = strlen(text);
    lua_pushlstring(L, text, length - (length > 0 && text[length - 1] == '\n'));
  } else if (cancelled) {
    lua_pushboolean(L, false);
  } else {
    lua_pushnil(L);
  }
  return 1;
}

static int remember(lua_State *L) {
  editor *e = luaL_checkudata(L, SELF, EDITOR);
  history(e->history, &(HistEvent){0}, H_ENTER, luaL_checkstring(L, 2));
  return 0;
}

static int close_editor(lua_State *L) {
  editor *e = luaL_checkudata(L, SELF, EDITOR);
  if (e->line) el_end(e->line);
  if (e->history) history_end(e->history);
  *e = (editor){0};
  return 0;
}

static editor *push_editor(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"read", read_text}, {"remember", remember}, {"__gc", close_editor}, {0}};
  editor *e = lua_newuserdatauv(L, sizeof *e, 0);
  *e = (editor){0};
  luaL_newmetatable(L, EDITOR);
  luaL_setfuncs(L, methods, 0);
  lua_pushvalue(L, -1);
  lua_setfield(L, -2, "__index");
  lua_setmetatable(L, -2);
  return e;
}

int open_editor(lua_State *L) {
  int history_size = (int)luaL_checkinteger(L, 1);
  if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return 0;
  // In the C locale, libedit drops every character that is not ASCII.
  const char *locale = setlocale(LC_CTYPE, "");
  if (!locale || strcmp(locale, "C") == 0) setlocale(LC_CTYPE, "C.UTF-8");

  editor *e = push_editor(L);
  e->line = el_init("gk", stdin, stdout, stderr);
  e->history = history_init();
  if (!e->line || !e->history) return luaL_error(L, "cannot start the line editor");
  const char *terminal = getenv("TERM");
  e->marks_pastes = terminal && strcmp(terminal, "dumb") != 0;
  history(e->history, &(HistEvent){0}, H_SETSIZE, history_size);
  el_set(e->line, EL_HIST, history, e->history);
  el_set(e->line, EL_CLIENTDATA, e);
  el_set(e->line, EL_PROMPT, prompt);
  el_set(e->line, EL_EDITOR, "emacs");
  el_set(e->line, EL_SIGNAL, 1);
  bind_keys(e->line);
  el_source(e->line, NULL);
  return 1;
}
