// The REPL, through a pseudo-terminal. Every step waits for output, never for a length of time.
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include "support.h"

// The editor asks for marked pastes when it is ready for keys, and stops that when it has a line.
#define EDITING "\033[?2004h"
#define EDITED "\033[?2004l"
#define PASTE(text) "\033[200~" text "\033[201~"
#define UP "\033[A"
#define LEFT "\033[D"
#define CTRL_C "\003"
#define CTRL_D "\004"

enum { PATIENCE_MS = 60000 };

typedef struct {
  char folder[32], history[64];
  int terminal;
  pid_t child;
  char unread[1 << 16], said[1 << 16];
} session;

// Waits for `text`, and returns what came before it, without carriage returns.
static const char *await(session *s, const char *text) {
  size_t length = strlen(s->unread);
  while (!strstr(s->unread, text)) {
    char c = 0;
    bool ready = poll(&(struct pollfd){s->terminal, POLLIN}, 1, PATIENCE_MS) == 1;
    if (!ready || length + 1 == sizeof s->unread || read(s->terminal, &c, 1) != 1) {
      fail_msg("\"%s\" did not come after: %s", text, s->unread);
    }
    if (c != '\r' && c != '\0') s->unread[length++] = c;
    s->unread[length] = '\0';
  }
  snprintf(s->said, sizeof s->said, "%.*s", (int)(length - strlen(text)), s->unread);
  s->unread[0] = '\0';
  return s->said;
}

static void press(session *s, const char *keys) {
  assert_int_equal(write(s->terminal, keys, strlen(keys)), strlen(keys));
}

// Presses keys that end a line, and returns what is printed before the next one is read.
static const char *enter(session *s, const char *keys) {
  press(s, keys);
  await(s, EDITED);
  return await(s, EDITING);
}

#define ANSWERS(keys, answer) assert_string_equal(enter(s, keys), answer)

static void assert_has(const char *text, const char *part) {
  if (!strstr(text, part)) fail_msg("\"%s\" is not in: %s", part, text);
}

// The arguments end at the first NULL.
static void launch(session *s, const char *first, const char *second) {
  s->terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  assert_true(s->terminal >= 0 && grantpt(s->terminal) == 0 && unlockpt(s->terminal) == 0);
  ioctl(s->terminal, TIOCSWINSZ, &(struct winsize){24, 80});
  int other_end = open(ptsname(s->terminal), O_RDWR | O_NOCTTY | O_CLOEXEC);
  s->child = fork();
  assert_true(other_end >= 0 && s->child >= 0);
  if (s->child == 0) {
    setsid();
    ioctl(other_end, TIOCSCTTY, 0);
    for (int stream = 0; stream < 3; stream++) dup2(other_end, stream);
    setenv("HOME", s->folder, 1);
    if (chdir(s->folder) != 0) _exit(127);
    execl(GK_PROGRAM, "gk", "-E", "--device=cpu", first, second, NULL);
    _exit(127);
  }
  close(other_end);
}

static void start(session *s) {
  launch(s, NULL, NULL);
  assert_has(await(s, EDITING), "Ctrl-D leaves");
}

// Presses keys that leave, and returns the exit status. The terminal must be left as it was found.
static int leave_by(session *s, const char *keys) {
  press(s, keys);
  await(s, EDITED);
  int status = 0;
  assert_int_equal(waitpid(s->child, &status, 0), s->child);
  s->child = 0;
  struct termios modes;
  assert_int_equal(tcgetattr(s->terminal, &modes), 0);
  assert_true((modes.c_lflag & ECHO) && (modes.c_lflag & ICANON) && modes.c_cc[VINTR] == 3);
  close(s->terminal);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static int leave(session *s) {
  return leave_by(s, CTRL_D);
}

static int make_session(void **state) {
  session *s = *state = calloc(1, sizeof *s);
  snprintf(s->folder, sizeof s->folder, "/tmp/gk-repl-XXXXXX");
  if (!mkdtemp(s->folder)) return -1;
  snprintf(s->history, sizeof s->history, "%s/.gk_history", s->folder);
  return setenv("TERM", "xterm", 1) | unsetenv("GK_HISTORY") | unsetenv("EDITRC");
}

static int end_session(void **state) {
  session *s = *state;
  if (s->child > 0) {
    kill(s->child, SIGKILL);
    waitpid(s->child, NULL, 0);
  }
  remove(s->history);
  int failed = rmdir(s->folder);
  free(s);
  return failed;
}

static void evaluates_and_edits(void **state) {
  session *s = *state;
  start(s);
  ANSWERS("local n = 6\r", "");
  ANSWERS("n * 7\r", "42\n");
  ANSWERS("_ + 1\r", "43\n");
  ANSWERS("13" LEFT "2\r", "123\n");
  ANSWERS("2 + 39\177\0011\005 + 100\r", "115\n");  // Backspace, Ctrl-A, Ctrl-E
  ANSWERS("12" LEFT CTRL_D "\r", "1\n");
  ANSWERS("utf8.len('naïve €'), #'€'\r", "7\t3\n");
  assert_int_equal(leave(s), 0);
}

static void takes_several_lines(void **state) {
  session *s = *state;
  start(s);
  ANSWERS("for i = 1, 2 do\r", "");
  await(s, ">> ");
  ANSWERS("\tprint(i)\r", "");
  ANSWERS("end\r", "1\n2\n");
  ANSWERS(UP "\r", "1\n2\n");
  assert_int_equal(leave(s), 0);
}

static void takes_pastes(void **state) {
  session *s = *state;
  start(s);
  ANSWERS(PASTE("local s = [[gk.gm\t\r\n]]\r#s\rlocal t = s\r\t:upper()\rt\r") "\r",
          "7\nGK.GM\t\n\n");
  ANSWERS(PASTE("1 +") " 2\r", "3\n");
  assert_has(enter(s, PASTE("local a = 1\rerror('halt')\ra = 2") "\r"), "halt");
  ANSWERS("a\r", "1\n");
  press(s, "local function f(x)\r\treturn x * 2\rend\rf(2100 + 21)\r");  // with no marks
  await(s, "4242\n");
  await(s, EDITING);
  assert_int_equal(leave(s), 0);
}

static void completes(void **state) {
  session *s = *state;
  start(s);
  ANSWERS("local model = {blocks = {{weight = gk.ones({2, 3})}}}\r", "");
  ANSWERS("tostr\t(gk.gm\t)\r", "op: gk.gmm\n");
  ANSWERS("mode\t.bl\t[1].w\t:nume\t()\r", "6\n");
  ANSWERS("'a'..gk.nn.Embe\t.name\r", "aEmbedding\n");
  ANSWERS("l = gk.layout.caus\t({rows = 4, block = 2})\r", "");
  ANSWERS("l:cou\t()\r", "3\n");
  ANSWERS("absent.x\t" CTRL_C, "^C\n");
  ANSWERS("t = {rand = 1, randint = 2, randn = 5}\r", "");
  press(s, "t.rand\t");
  await(s, "rand     randint  randn\n> t.rand");
  ANSWERS("n\r", "5\n");
  assert_int_equal(leave(s), 0);
}

static void completes_paths(void **state) {
  session *s = *state;
  start(s);
  ANSWERS("assert(os.execute('mkdir data')) names = {'a b.npy', 'é', 'è', \"it's\\27\", '.x'}\r",
          "");
  ANSWERS("for _, name in ipairs(names) do io.open('data/' .. name, 'w'):close() end\r", "");
  ANSWERS("'da\ta \t\r", "data/a b.npy\n");
  ANSWERS("#\"'\" .. \"data/.\t\r", "1data/.x\n");
  ANSWERS("'data/i\t == 'data/' .. names[4]\r", "true\n");
  ANSWERS("'data/a'" LEFT "\t\r", "data/a b.npy\n");
  ANSWERS("'absent/\t' .. [['da]] .. gk.vers\t:sub(1, 0)\r", "absent/'da\n");
  press(s, "'data/\t");
  await(s, "\na b.npy    it\\'s\\027  è          é\n> 'data/");
  ANSWERS("é\t\r", "data/é\n");
  ANSWERS("for _, name in ipairs(names) do os.remove('data/' .. name) end os.remove('data')\r", "");
  assert_int_equal(leave_by(s, "exit\r"), 0);
}

#define CLEAR "\033[K"
#define DRAWN(line) CLEAR "\033[?7l" line

static void draws_a_progress_bar(void **state) {
  session *s = *state;
  start(s);
  const char *said = enter(s,
                           "for _, b in gk.progress(8, {initial = 3, label = 'x'}) do "
                           "b:print('line') error('halt') end\r");
  assert_has(said, DRAWN("x   37% |███████████████                         |  3/8  0:0"));
  assert_has(said, CLEAR "line\n" DRAWN("x   37%"));
  assert_has(said, "\033[?7h" CLEAR "stdin:1: halt");
  said = enter(s, "for _ in gk.progress(1, {label = ('x'):rep(200)}) do end\r");
  assert_int_equal(strstr(said, "...\033[?7h") - strchr(said, 'x'), 80 - 1 - 3);
  assert_int_equal(leave_by(s, "quit(3)\r"), 3);
}

static void saves_history(void **state) {
  session *s = *state;
  start(s);
  ANSWERS("'needle\\n' .. [[\r", "");
  ANSWERS("x]]\r", "needle\nx\n");
  ANSWERS("1 + 1\r", "2\n");
  ANSWERS("1 + 1\r", "2\n");
  assert_int_equal(leave(s), 0);
  struct stat file;
  assert_int_equal(stat(s->history, &file), 0);
  assert_int_equal(file.st_mode & 0777, 0600);

  start(s);
  ANSWERS(UP UP "\r", "needle\nx\n");
  ANSWERS("\0221 +\r", "2\n");  // Ctrl-R
  assert_int_equal(leave(s), 0);
}

static void drops_the_entry_on_ctrl_c(void **state) {
  session *s = *state;
  start(s);
  ANSWERS("local n = 1\r", "");
  ANSWERS("n = 2" LEFT LEFT CTRL_C, "^C\n");
  ANSWERS("do n = 3\r", "");
  ANSWERS("end" CTRL_C, "^C\n");
  ANSWERS("n\r", "1\n");
  assert_int_equal(leave(s), 0);
}

static void interrupt(session *s) {
  await(s, "spinning\n");
  press(s, CTRL_C);
  assert_has(await(s, EDITING), "interrupted");
}

static void stops_loops_on_ctrl_c(void **state) {
  static const char *const LOOPS[] = {
      "local n = 7 while true do spin() end\r",
      "while true do pcall(spin) end\r",
      "while true do pcall(coroutine.wrap(spin)) end\r",
      "while true do coroutine.resume(coroutine.create(spin)) end\r",
      "gk.scope(spin)\r",
      "local _ <close> = setmetatable({}, {__close = function() closed = true end}) spin()\r",
  };
  session *s = *state;
  start(s);
  ANSWERS("local x = gk.ones({2})\r", "");
  ANSWERS("function spin() print('spinning') while true do local y = x + x end end\r", "");
  for (size_t i = 0; i < sizeof LOOPS / sizeof *LOOPS; i++) {
    ANSWERS("for _ = 1, 1e4 do end return x:sum():item()\r", "2.0\n");
    press(s, LOOPS[i]);
    interrupt(s);
  }
  ANSWERS("closed, n\r", "true\t7\n");
  assert_int_equal(leave(s), 0);
}

static void follows_an_interrupted_script(void **state) {
  session *s = *state;
  launch(s, "-i", "-ekept = 5 print('spinning') while true do end");
  interrupt(s);
  ANSWERS("kept\r", "5\n");
  assert_int_equal(leave(s), 1);
}

int main(void) {
#define SESSION(test) cmocka_unit_test_setup_teardown(test, make_session, end_session)
  const struct CMUnitTest tests[] = {
      SESSION(evaluates_and_edits),   SESSION(takes_several_lines),
      SESSION(takes_pastes),          SESSION(completes),
      SESSION(completes_paths),       SESSION(draws_a_progress_bar),
      SESSION(saves_history),         SESSION(drops_the_entry_on_ctrl_c),
      SESSION(stops_loops_on_ctrl_c), SESSION(follows_an_interrupted_script),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
