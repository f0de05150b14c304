// A small service: threads that share one copy of a model's weights answer requests from the
// standard input, and stream their text to the standard output. service.lua is its script.
//
//   generate ID PROMPT   gives lines "text ID TEXT", and then one of "done ID", "cancelled ID" and
//                        "error ID MESSAGE"
//   cancel ID            ends that request, whether it waits or runs
//   reload               reads the script again for later requests, and gives "loaded VERSION"
//
// A line that cannot be obeyed gives "refused LINE_NUMBER MESSAGE", and changes nothing.
#define _POSIX_C_SOURCE 200809L  // for flockfile
#include <gk_lua.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_THREADS 64
#define MOST_LINE_BYTES (1 << 20)
#define MOST_ID_BYTES 63
#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

// One version of the script: its bytecode, and that of the modules which it requires.
typedef struct {
  gk_value chunks;
  long number, references;
} version;

typedef struct request {
  struct request *next;
  version *script;  // the current one when it arrived
  bool is_taken, is_cancelled;
  gk_interpreter *running_in;
  char id[MOST_ID_BYTES + 1];
  size_t length;
  char prompt[];
} request;

typedef struct {
  pthread_t thread;
  gk_context *cx;
  gk_interpreter *lua;  // NULL until its first request
  long version_number;
  request *request;
} worker;

// These are set before the workers start.
static const char *script_path, *model_folder;
static gk_value weights;

// The lock guards the requests, the versions' counts, and `is_closing`.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_news = PTHREAD_COND_INITIALIZER;
static request *requests;  // waiting and running, oldest first
static bool is_closing;

// ---- Output ----

// Writes one whole line, on any thread.
static void say(const char *word, const char *tag, gk_value text) {
  flockfile(stdout);
  printf("%s %s%s", word, tag, text.length > 0 ? " " : "");
  for (size_t i = 0; i < text.length; i++) {
    unsigned char c = (unsigned char)text.string[i];
    if (c == '\n' || c == '\\') {
      fputs(c == '\n' ? "\\n" : "\\\\", stdout);
    } else {
      printf(c < ' ' || c == 0x7F ? "\\x%02X" : "%c", c);
    }
  }
  putchar('\n');
  fflush(stdout);
  funlockfile(stdout);
}

static void say_numbered(const char *word, long number, const char *text) {
  char tag[24];
  snprintf(tag, sizeof tag, "%ld", number);
  say(word, tag, gk_string_value(text));
}

static void print_to_stderr(void *data, const char *text, size_t length) {
  fwrite(text, 1, length, stderr);
}

// ---- Scripts ----

// Runs the script, and returns the chunks of every file that it took. A file that is in `chunks`
// already is not read, so all workers run the same version whatever happens on the disk.
static const char LOADER[] =
    "function(path, chunks)\n"
    "  for i, search in ipairs(package.searchers) do\n"
    "    package.searchers[i] = function(name)\n"
    "      local found = chunks[name] and load(chunks[name]) or search(name)\n"
    "      chunks[name] = type(found) == 'function' and string.dump(found) or nil\n"
    "      return found\n"
    "    end\n"
    "  end\n"
    "  chunks[1] = chunks[1] or string.dump(assert(loadfile(path)))\n"
    "  M = load(chunks[1])()\n"
    "  assert(type(M) == 'table' and M.generate, path .. ' must return a table with generate')\n"
    "  function serve() M.generate(accept(), emit) end\n"
    "  return chunks\n"
    "end";

// Gives the worker a new interpreter, in which the script has run. Each function that returns a
// text gives NULL for success, and else a message that lasts until the worker is used again.
static const char *open_script(worker *w, gk_value *chunks) {
  gk_interpreter_options options = {
      .cancellable = true, .no_process = true, .print = print_to_stderr};
  if (gk_interpreter_create(w->cx, &options, &w->lua) != GK_OK) return "no interpreter starts";
  gk_value loader, arguments[] = {gk_string_value(script_path), *chunks};
  bool ok = gk_interpreter_eval(w->lua, "service", LOADER, strlen(LOADER), &loader) == GK_OK &&
            gk_interpreter_invoke(w->lua, loader, NULL, arguments, 2, chunks, 1) == GK_OK;
  return ok ? NULL : gk_interpreter_error(w->lua);
}

static void close_script(worker *w) {
  gk_sync(w->cx);  // no work on a GPU may outlast the shares that it reads
  gk_interpreter_close(w->lua);
  w->lua = NULL;
  w->version_number = 0;
}

// Has the script build its model around read-only shares of the weights.
static const char *start_script(worker *w) {
  gk_value arguments[] = {gk_string_value(model_folder), {0}};
  if (gk_value_share(w->cx, weights, &arguments[1]) != GK_OK) return gk_last_error(w->cx);
  gk_status status = gk_interpreter_call(w->lua, "M.start", arguments, 2, NULL, 0);
  gk_value_release(&arguments[1]);
  return status == GK_OK ? NULL : gk_interpreter_error(w->lua);
}

// Call it with the lock held.
static void release_version(version *v) {
  if (!v || --v->references > 0) return;
  gk_value_release(&v->chunks);
  free(v);
}

// ---- Workers ----

// accept() returns the prompt. Only a script that is running can be cancelled, so it is the script
// that makes itself known, and that finds a cancel which came too early.
static gk_status accept_request(gk_host_call *call, const gk_value *arguments, int count,
                                void *data) {
  const worker *w = data;
  request *r = w->request;
  if (!r) return gk_host_fail(call, "there is no request");
  pthread_mutex_lock(&lock);
  r->running_in = w->lua;
  bool is_cancelled = r->is_cancelled;
  pthread_mutex_unlock(&lock);
  if (is_cancelled) return gk_host_fail(call, "the request was cancelled");
  return gk_host_return(call, (gk_value){GK_VALUE_STRING, .string = r->prompt, r->length});
}

static gk_status emit(gk_host_call *call, const gk_value *arguments, int count, void *data) {
  const worker *w = data;
  if (count < 1 || arguments[0].kind != GK_VALUE_STRING) {
    return gk_host_fail(call, "text must be a string");
  }
  if (!w->request) return gk_host_fail(call, "there is no request");
  if (arguments[0].length > 0) say("text", w->request->id, arguments[0]);
  return GK_OK;
}

static const char *serve(worker *w, const version *script) {
  if (w->version_number != script->number) {
    close_script(w);
    gk_value chunks = script->chunks;
    const char *failure = open_script(w, &chunks);
    if (failure || (failure = start_script(w))) return failure;
    if (gk_interpreter_register(w->lua, "accept", accept_request, w) != GK_OK ||
        gk_interpreter_register(w->lua, "emit", emit, w) != GK_OK) {
      return gk_interpreter_error(w->lua);
    }
    w->version_number = script->number;
  }
  gk_status status = gk_interpreter_call(w->lua, "serve", NULL, 0, NULL, 0);
  return status == GK_OK ? NULL : gk_interpreter_error(w->lua);
}

// The link to the request with this ID, or else the end of the list. Call it with the lock held.
static request **find(const char *id) {
  request **link = &requests;
  while (*link && strcmp((*link)->id, id) != 0) link = &(*link)->next;
  return link;
}

// Once it has left the list, no cancel can reach its interpreter. Call it with the lock held.
static void finish(request *r, const char *failure) {
  *find(r->id) = r->next;
  const char *word = r->is_cancelled ? "cancelled" : failure ? "error" : "done";
  say(word, r->id, gk_string_value(r->is_cancelled ? NULL : failure));
  release_version(r->script);
  free(r);
}

static void *work(void *data) {
  worker *w = data;
  pthread_mutex_lock(&lock);
  for (;;) {
    request *r = requests;
    while (r && r->is_taken) r = r->next;
    if (!r && is_closing) break;
    if (!r) {
      pthread_cond_wait(&has_news, &lock);
      continue;
    }
    r->is_taken = true;
    w->request = r;
    pthread_mutex_unlock(&lock);
    const char *failure = serve(w, r->script);
    pthread_mutex_lock(&lock);
    w->request = NULL;
    finish(r, failure);
  }
  pthread_mutex_unlock(&lock);
  close_script(w);
  gk_context_release(w->cx);
  return NULL;
}

// ---- The main thread, whose context owns the weights ----

static gk_context *root;
static version *current;
static long line_number;

static void refuse(const char *message) {
  if (line_number > 0) {
    say_numbered("refused", line_number, message);
  } else {
    fprintf(stderr, "service: %s\n", message);
  }
}

static bool load_weights(void) {
  worker w = {.cx = root};
  gk_value chunks = gk_array_value(NULL, 0), folder = gk_string_value(model_folder), state;
  const char *failure = open_script(&w, &chunks);
  if (!failure && gk_interpreter_call(w.lua, "M.load", &folder, 1, &state, 1) != GK_OK) {
    failure = gk_interpreter_error(w.lua);
  }
  if (!failure && (gk_value_share(root, state, &weights) != GK_OK || gk_sync(root) != GK_OK)) {
    failure = gk_last_error(root);
  }
  if (failure) refuse(failure);
  close_script(&w);
  return !failure;
}

// The script becomes the current one only if it starts as it will in a worker.
static void reload(void) {
  worker trial = {0};
  version *v = calloc(1, sizeof *v);
  if (!v || gk_context_spawn(root, &trial.cx) != GK_OK) {
    free(v);
    refuse("out of memory");
    return;
  }
  *v = (version){.number = current ? current->number + 1 : 1, .references = 1};
  gk_value chunks = gk_array_value(NULL, 0);
  const char *failure = open_script(&trial, &chunks);
  if (!failure && gk_value_share(root, chunks, &v->chunks) != GK_OK) failure = gk_last_error(root);
  if (failure || (failure = start_script(&trial))) {
    refuse(failure);
  } else {
    say_numbered("loaded", v->number, NULL);
  }
  pthread_mutex_lock(&lock);
  release_version(failure ? v : current);
  if (!failure) current = v;
  pthread_mutex_unlock(&lock);
  close_script(&trial);
  gk_context_release(trial.cx);
}

// Call this and the next with the lock held.
static void submit(const char *id, const char *prompt, size_t length) {
  request **end = find(id), *r = *end ? NULL : malloc(sizeof *r + length);
  if (!r) {
    refuse(*end ? "a request with this ID has not ended" : "out of memory");
    return;
  }
  *r = (request){.script = current, .length = length};
  snprintf(r->id, sizeof r->id, "%s", id);
  memcpy(r->prompt, prompt, length);
  current->references++;
  *end = r;
  pthread_cond_signal(&has_news);
}

static void cancel(const char *id) {
  request *r = *find(id);
  if (!r) {
    refuse("no request with this ID waits or runs");
    return;
  }
  r->is_cancelled = true;
  if (r->running_in) gk_interpreter_cancel(r->running_in);
  if (!r->is_taken) finish(r, NULL);
}

// Cuts off a word, and the spaces after it. It is "" if it is too long or has other characters.
static const char *take_word(char **rest, const char *end) {
  char *word = *rest + strspn(*rest, " \t"), *after = word + strspn(word, ID_CHARACTERS);
  *rest = after + strspn(after, " \t");
  if (after - word > MOST_ID_BYTES || (*rest == after && after != end)) return "";
  *after = '\0';
  return word;
}

static void obey(char *line, size_t length) {
  char *end = line + length;
  if (line < end && end[-1] == '\r') end--;
  *end = '\0';
  if (line_number == 1 && strncmp(line, "\xEF\xBB\xBF", 3) == 0) line += 3;
  if (line + strspn(line, " \t") == end) return;
  const char *command = take_word(&line, end);
  if (strcmp(command, "reload") == 0 && line == end) {
    reload();
    return;
  }
  const char *id = take_word(&line, end);
  pthread_mutex_lock(&lock);
  if (strcmp(command, "generate") == 0 && *id && line < end) {
    submit(id, line, (size_t)(end - line));
  } else if (strcmp(command, "cancel") == 0 && *id && line == end) {
    cancel(id);
  } else {
    refuse(
        "expected \"generate ID PROMPT\", \"cancel ID\" or \"reload\", where an ID is up to 63 "
        "letters, digits and _.-");
  }
  pthread_mutex_unlock(&lock);
}

static void read_commands(void) {
  static char line[MOST_LINE_BYTES + 1];
  for (int c = 0; c != EOF;) {
    size_t length = 0;
    for (; (c = getchar()) != EOF && c != '\n'; length++) {
      if (length < MOST_LINE_BYTES) line[length] = (char)c;
    }
    line_number++;
    length <= MOST_LINE_BYTES ? obey(line, length) : refuse("the line has more than 1 MiB");
  }
}

static bool run_workers(long count) {
  static worker workers[MOST_THREADS];
  long started = 0;
  for (worker *w = workers; started < count && gk_context_spawn(root, &w->cx) == GK_OK; w++) {
    if (pthread_create(&w->thread, NULL, work, w) != 0) break;
    started++;
  }
  if (started == count) {
    read_commands();
  } else {
    fprintf(stderr, "service: only %ld of %ld threads could start\n", started, count);
    gk_context_release(workers[started].cx);
  }
  pthread_mutex_lock(&lock);
  is_closing = true;
  pthread_cond_broadcast(&has_news);
  pthread_mutex_unlock(&lock);
  for (long i = 0; i < started; i++) pthread_join(workers[i].thread, NULL);
  return started == count;
}

int main(int argc, char **argv) {
  char *rest = "";
  long count = argc == 4 ? strtol(argv[3], &rest, 10) : 2;
  if (argc < 3 || argc > 4 || *rest || count < 1 || count > MOST_THREADS) {
    fprintf(stderr, "usage: service SCRIPT MODEL_FOLDER [THREADS], with 1 to %d threads\n",
            MOST_THREADS);
    return EXIT_FAILURE;
  }
  script_path = argv[1];
  model_folder = argv[2];
  if (gk_context_create(&root) == GK_OK && load_weights()) reload();
  bool succeeded = current && run_workers(count) && !ferror(stdin) && !ferror(stdout);
  release_version(current);
  gk_value_release(&weights);
  gk_context_release(root);
  return succeeded ? EXIT_SUCCESS : EXIT_FAILURE;
}
