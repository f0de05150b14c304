// gk.csv: tables of numbers and labels. The options' strings stay alive in the caller's tables.
#include <string.h>
#include <strings.h>

#include "bind/bind.h"

// ---- Arguments ----

static char arg_delimiter(call *c, int index, const char *name) {
  const char *text = arg_string(c, index, name);
  if (strlen(text) != 1 || !strchr(",;\t|: ~^", *text)) {
    raise_argument(c, index, name, "a tab, a space or one of , ; | : ~ ^");
  }
  return *text;
}

static char arg_decimal(call *c, int index, const char *name) {
  const char *text = arg_string(c, index, name);
  if (strcmp(text, ".") != 0 && strcmp(text, ",") != 0) {
    raise_argument(c, index, name, "\".\" or \",\"");
  }
  return *text;
}

static int64_t arg_count(call *c, int index, const char *name) {
  int64_t count = arg_integer(c, index, name);
  if (count < 0) raise_argument(c, index, name, "at least 0");
  return count;
}

// Reads the value at `index` into `item`. The value that it leaves on top of the stack is kept
// alive.
typedef void item_reader(call *c, int index, const char *label, void *item);

// Pushes and returns a C array with an item for each entry of a Lua array. NULL for nil.
static void *arg_list(call *c, int index, const char *name, item_reader *read, size_t item_size,
                      size_t *count) {
  lua_State *L = c->L;
  if (lua_isnil(L, index)) return NULL;
  if (!lua_istable(L, index)) raise_argument(c, index, name, "an array");
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  *count = array_length(c, index, name);
  char *items = lua_newuserdatauv(L, (*count + 1) * item_size, 1);
  lua_newtable(L);
  int kept = lua_gettop(L);
  for (size_t i = 0; i < *count; i++) {
    const char *label = lua_pushfstring(L, "%s[%I]", name, (lua_Integer)i + 1);
    lua_rawgeti(L, index, (lua_Integer)i + 1);
    read(c, kept + 2, label, items + i * item_size);
    lua_rawseti(L, kept, (lua_Integer)i + 1);
    lua_settop(L, kept);
  }
  lua_setiuservalue(L, -2, 1);
  return items;
}

static void read_text(call *c, int index, const char *label, void *item) {
  *(const char **)item = arg_string(c, index, label);
}

static void read_selector(call *c, int index, const char *label, void *item) {
  gk_csv_selector *selector = item;
  if (lua_type(c->L, index) == LUA_TSTRING) {
    *selector = (gk_csv_selector){arg_string(c, index, label)};
  } else if (lua_type(c->L, index) == LUA_TNUMBER) {
    *selector = (gk_csv_selector){NULL, arg_integer(c, index, label)};
  } else {
    raise_argument(c, index, label, "a column's name or position");
  }
}

// ---- gk.csv.load ----

static void release_csv(void *object) {
  gk_csv_release(object);
}

static const handle_kind CSV_HANDLE = {"gk.Csv", "CSV table", release_csv};

static void push_column(lua_State *L, const gk_csv_column *column) {
  lua_createtable(L, 0, 3);
  set_string(L, "name", column->name);
  set_integer(L, "position", column->position);
  if (!column->labels) return;
  lua_createtable(L, (int)column->label_count, 0);
  for (size_t i = 0; i < column->label_count; i++) {
    lua_pushstring(L, column->labels[i]);
    lua_rawseti(L, -2, (lua_Integer)i + 1);
  }
  lua_setfield(L, -2, "labels");
}

static int load(call *c) {
  enum {
    COLUMNS,
    LABELS,
    MISSING,
    DTYPE,
    DEVICE,
    DELIMITER,
    DECIMAL,
    ENCODING,
    HEADER,
    SKIP,
    ROWS,
    LINES
  };
  const char *path = arg_string(c, 1, "path");
  int at = arg_options(c, 2,
                       NAMES("columns", "labels", "missing", "dtype", "device", "delimiter",
                             "decimal", "encoding", "header", "skip", "rows", "lines"));
  bool wants_lines = OR_DEFAULT(arg_boolean, c, at + LINES, "lines", false);
  gk_csv_options o = {.dtype = OR_DEFAULT(arg_dtype, c, at + DTYPE, "dtype", GK_F32)};
  gk_device device = OR_DEFAULT(arg_device, c, at + DEVICE, "device", default_device(c));
  o.delimiter = OR_DEFAULT(arg_delimiter, c, at + DELIMITER, "delimiter", 0);
  o.decimal = OR_DEFAULT(arg_decimal, c, at + DECIMAL, "decimal", 0);
  o.encoding = OR_DEFAULT(arg_string, c, at + ENCODING, "encoding", NULL);
  o.skip = OR_DEFAULT(arg_count, c, at + SKIP, "skip", -1);
  o.rows = OR_DEFAULT(arg_count, c, at + ROWS, "rows", -1);
  if (!lua_isnil(c->L, at + HEADER)) {
    o.header = arg_boolean(c, at + HEADER, "header") ? GK_CSV_HEADER : GK_CSV_NO_HEADER;
  }
  o.columns =
      arg_list(c, at + COLUMNS, "columns", read_selector, sizeof *o.columns, &o.column_count);
  o.labels = arg_list(c, at + LABELS, "labels", read_selector, sizeof *o.labels, &o.label_count);
  o.missing = arg_list(c, at + MISSING, "missing", read_text, sizeof *o.missing, &o.missing_count);

  handle *owner = push_local_handle(c, &CSV_HANDLE);
  gk_tensor **values = push_tensor(c);
  gk_csv *csv;
  CORE(c, gk_csv_load(c->cx, path, device, &o, values, &csv));
  owner->object = csv;
  lua_createtable(c->L, (int)csv->count, 0);
  for (size_t i = 0; i < csv->count; i++) {
    push_column(c->L, &csv->columns[i]);
    lua_rawseti(c->L, -2, (lua_Integer)i + 1);
  }
  if (!wants_lines) return 2;
  int64_t rows = gk_tensor_shape(*values)->size[0];
  lua_createtable(c->L, (int)rows, 0);
  for (int64_t row = 0; row < rows; row++) {
    lua_pushinteger(c->L, csv->lines[row]);
    lua_rawseti(c->L, -2, row + 1);
  }
  return 3;
}

// ---- gk.csv.save ----

// A name, or a table like those that gk.csv.load gives.
static void read_column(call *c, int index, const char *label, void *item) {
  gk_csv_column *column = item;
  *column = (gk_csv_column){0};
  if (lua_type(c->L, index) == LUA_TSTRING) {
    column->name = arg_string(c, index, label);
    return;
  }
  if (!lua_istable(c->L, index)) raise_argument(c, index, label, "a name or a table");
  int at = arg_fields(c, index, NAMES("name", "labels", "position"));
  const char *name = lua_pushfstring(c->L, "%s.name", label);
  const char *labels = lua_pushfstring(c->L, "%s.labels", label);
  column->name = OR_DEFAULT(arg_string, c, at, name, NULL);
  column->labels =
      arg_list(c, at + 1, labels, read_text, sizeof *column->labels, &column->label_count);
}

static int save(call *c) {
  enum { COLUMNS, DELIMITER, DECIMAL };
  const char *path = arg_string(c, 1, "path");
  const gk_tensor *x = arg_tensor(c, 2, "x");
  int at = arg_options(c, 3, NAMES("columns", "delimiter", "decimal"));
  gk_csv_format f = {.decimal = OR_DEFAULT(arg_decimal, c, at + DECIMAL, "decimal", '.')};
  const char *ending = strrchr(path, '.');
  char usual = f.decimal == ',' ? ';' : ',';
  if (ending && strcasecmp(ending, ".tsv") == 0) usual = '\t';
  f.delimiter = OR_DEFAULT(arg_delimiter, c, at + DELIMITER, "delimiter", usual);
  f.columns = arg_list(c, at + COLUMNS, "columns", read_column, sizeof *f.columns, &f.column_count);
  CORE(c, gk_csv_save(c->cx, path, x, &f));
  return 0;
}

void open_csv(const tables *t) {
  static const binding functions[] = {{"csv.load", load}, {"csv.save", save}, {0}};
  lua_newtable(t->L);
  add_functions(t->L, lua_gettop(t->L), functions);
  lua_setfield(t->L, t->module, "csv");
}
