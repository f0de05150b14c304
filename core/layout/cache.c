// What a layout remembers: a list of tables and derived layouts, the latest used first.
//
// Only the thread that the context serves changes a list. An entry owns a derived layout only if it
// made it, so ownership is a tree. To every other layout it has a weak reference, which keeps the
// address from being reused and tells the entry when that layout is gone. A result that equals an
// ancestor is replaced by it, or a loop that transposes its last result would grow a chain without
// end.
//
// A list keeps its latest few entries whatever their size, so that a repeated step finds them all,
// and older ones within a budget of bytes. What nothing else holds goes when memory runs short.
#include <stdlib.h>

#include "layout/layout.h"

#define MAX_ENTRIES 256
#define MAX_ANCESTORS 64
#define LATEST_LAYOUTS 8
#define LATEST_TABLES 32

// The budget is this, plus a multiple of the layout's own bytes.
#define BUDGET_BYTES ((size_t)16 << 20)
#define BUDGET_MULTIPLE 4

typedef struct {
  table_maker *make_table;
  layout_maker *make_layout;
  const device *device;  // a table's
  layout_key key;
} entry_name;

struct cache_entry {
  cache_entry *next;
  entry_name name;

  gk_tensor *table;
  int64_t note[TABLE_NOTES];
  uint64_t recording;  // the graph that uploads the table, and alone may use it; 0 for none

  gk_layout *derived;  // a weak reference
  bool owns_derived;
};

static void free_entry(cache_entry *e) {
  for (int i = 0; i < KEY_LAYOUTS; i++) layout_unwatch((gk_layout *)e->name.key.other[i]);
  gk_tensor_release(e->table);
  if (e->owns_derived) gk_layout_release(e->derived);
  layout_unwatch(e->derived);
  free(e);
}

static cache_entry *unlink_entry(cache_entry **link) {
  cache_entry *e = *link;
  *link = e->next;
  return e;
}

static cache_entry *put_first(const gk_layout *layout, cache_entry *e) {
  e->next = layout->cache;
  ((gk_layout *)layout)->cache = e;
  return e;
}

static bool is_gone(const gk_layout *layout) {
  return layout && atomic_load(&layout->references) == 0;
}

static bool is_stale(const cache_entry *e) {
  for (int i = 0; i < KEY_LAYOUTS; i++) {
    if (is_gone(e->name.key.other[i])) return true;
  }
  return is_gone(e->derived) ||
         (e->recording != 0 && e->recording != recording_number(e->name.device));
}

static bool same_name(const entry_name *a, const entry_name *b) {
  return a->make_table == b->make_table && a->make_layout == b->make_layout &&
         a->device == b->device && memcmp(&a->key, &b->key, sizeof a->key) == 0;
}

static cache_entry *find_entry(const gk_layout *layout, const entry_name *name) {
  for (cache_entry **link = &((gk_layout *)layout)->cache; *link;) {
    if (is_stale(*link)) {
      free_entry(unlink_entry(link));
    } else if (same_name(&(*link)->name, name)) {
      return put_first(layout, unlink_entry(link));
    } else {
      link = &(*link)->next;
    }
  }
  return NULL;
}

// ---- The budget ----

// With all that a derived layout has cached in turn.
static size_t entry_bytes(const cache_entry *e) {
  if (e->table) return tensor_bytes(e->table);
  if (!e->owns_derived) return 0;
  size_t bytes = tensor_bytes(e->derived->tables);
  for (const cache_entry *own = e->derived->cache; own; own = own->next) bytes += entry_bytes(own);
  return bytes;
}

static void drop_oldest(gk_layout *layout) {
  size_t bytes = 0, budget = BUDGET_BYTES + BUDGET_MULTIPLE * tensor_bytes(layout->tables);
  int tables = 0, layouts = 0;
  for (cache_entry **link = &layout->cache; *link;) {
    const cache_entry *e = *link;
    bool is_latest = e->table ? tables < LATEST_TABLES : layouts < LATEST_LAYOUTS;
    size_t with_it = bytes + entry_bytes(e);
    if (is_stale(e) || (!is_latest && (with_it > budget || tables + layouts >= MAX_ENTRIES))) {
      free_entry(unlink_entry(link));
    } else {
      bytes = with_it;
      ++*(e->table ? &tables : &layouts);
      link = &(*link)->next;
    }
  }
}

// Takes a reference to the parent, if that lives, and drops the one to `layout`.
static gk_layout *move_to_parent(gk_layout *layout) {
  gk_layout *parent = layout_revive(layout->parent);
  gk_layout_release(layout);
  return parent;
}

// A layout's new entry counts towards its ancestors' budgets too.
static void keep_budgets(const gk_layout *layout) {
  for (gk_layout *at = gk_layout_retain(layout); at; at = move_to_parent(at)) drop_oldest(at);
}

// ---- Giving way: the context lists the layouts that have had an entry ----

// A reference to the next live layout of the list, or with NULL to the first.
static gk_layout *next_caching(gk_context *cx, const gk_layout *after) {
  pthread_mutex_lock(&cx->caching_lock);
  gk_layout *next = after ? after->next_caching : cx->caching;
  while (next && !layout_revive(next)) next = next->next_caching;
  pthread_mutex_unlock(&cx->caching_lock);
  return next;
}

// Dropping what an op, a graph or a caller also holds would free nothing.
static bool alone_holds(const cache_entry *e, const device *dev) {
  if (!e->table) return e->owns_derived && dev->backend->is_host && e->derived->references == 1;
  return e->name.device == dev && e->table->references == 1 && e->table->storage->references == 1;
}

static void drop_cached(const device *dev) {
  for (gk_layout *layout = next_caching(dev->cx, NULL), *next; layout; layout = next) {
    for (cache_entry **link = &layout->cache; *link;) {
      if (is_stale(*link) || alone_holds(*link, dev)) {
        free_entry(unlink_entry(link));
      } else {
        link = &(*link)->next;
      }
    }
    next = next_caching(dev->cx, layout);
    gk_layout_release(layout);
  }
}

static void enlist(gk_context *cx, gk_layout *layout) {
  cx->drop_cached = drop_cached;
  pthread_mutex_lock(&cx->caching_lock);
  layout->is_listed = true;
  layout->next_caching = cx->caching;
  if (cx->caching) cx->caching->previous_caching = layout;
  cx->caching = layout;
  pthread_mutex_unlock(&cx->caching_lock);
}

void layout_clear_cache(gk_layout *layout) {
  if (!layout->is_listed) return;
  gk_context *cx = gk_tensor_context(layout->tables);
  pthread_mutex_lock(&cx->caching_lock);
  gk_layout *previous = layout->previous_caching, *next = layout->next_caching;
  *(previous ? &previous->next_caching : &cx->caching) = next;
  if (next) next->previous_caching = previous;
  pthread_mutex_unlock(&cx->caching_lock);
  while (layout->cache) free_entry(unlink_entry(&layout->cache));
}

// ---- Making entries ----

static cache_entry *add_entry(op_frame *op, const gk_layout *layout, const entry_name *name) {
  if (!op_ok(op)) return NULL;
  cache_entry *e = malloc(sizeof *e);
  if (!e) {
    op_fail(op, GK_ERROR_MEMORY, "out of host memory");
    return NULL;
  }
  *e = (cache_entry){.name = *name};
  for (int i = 0; i < KEY_LAYOUTS; i++) layout_watch(name->key.other[i]);
  if (!layout->is_listed) enlist(op->cx, (gk_layout *)layout);
  return put_first(layout, e);
}

static cache_entry *add_table(op_frame *op, const gk_layout *layout, const entry_name *name) {
  host_table made = {0};
  name->make_table(op, layout, &name->key, &made);
  gk_tensor *table = op_lasting(op, GK_U8, SHAPE((int64_t)made.bytes));
  if (made.bytes > 0) OP_RUN(op, upload, table->data, made.data, made.bytes);
  cache_entry *e = add_entry(op, layout, name);
  if (!e) return NULL;
  e->table = gk_tensor_retain(table);
  e->recording = recording_number(op->device);
  memcpy(e->note, made.note, sizeof e->note);
  keep_budgets(layout);
  return e;
}

bool op_layout_table(op_frame *op, const gk_layout *layout, table_maker *make, layout_key key,
                     device_table *out) {
  *out = (device_table){0};
  if (!op_layout_input(op, "layout", &layout)) return false;
  entry_name name = {.make_table = make, .device = op->device, .key = key};
  cache_entry *e = find_entry(layout, &name);
  if (!e) e = add_table(op, layout, &name);
  // The frame's own reference outlasts an eviction, and the declaration makes a graph keep it.
  if (!e || !op_input(op, "layout", op_adopt(op, gk_tensor_retain(e->table)), TYPE(GK_U8))) {
    return false;
  }
  *out = (device_table){e->table->data, tensor_bytes(e->table)};
  memcpy(out->note, e->note, sizeof out->note);
  return true;
}

// A reference to `layout` or an ancestor that equals `made`, else NULL. Counts those that it
// passes.
static gk_layout *equal_ancestor(const gk_layout *layout, const gk_layout *made, int *passed) {
  gk_layout *ancestor = gk_layout_retain(layout);
  for (*passed = 0; ancestor && !gk_layout_equal(ancestor, made); ++*passed) {
    ancestor = move_to_parent(ancestor);
  }
  return ancestor;
}

static gk_layout *add_derived(op_frame *op, const gk_layout *layout, const entry_name *name) {
  SCOPED_LAYOUT made = name->make_layout(op, layout, &name->key);
  cache_entry *e = add_entry(op, layout, name);
  if (!e) return NULL;
  int ancestors;
  gk_layout *twin = equal_ancestor(layout, made, &ancestors);
  bool is_new = !twin && !made->parent && atomic_load(&made->references) == 1;
  e->derived = layout_watch(twin ? twin : made);
  e->owns_derived = is_new && ancestors < MAX_ANCESTORS;
  if (e->owns_derived) gk_layout_retain(made)->parent = layout_watch(layout);
  keep_budgets(layout);
  return twin ? twin : gk_layout_retain(made);
}

gk_layout *op_layout_derive(op_frame *op, const gk_layout *layout, layout_maker *make,
                            layout_key key) {
  if (!op_layout_input(op, "layout", &layout)) return NULL;
  entry_name name = {.make_layout = make, .key = key};
  cache_entry *e = find_entry(layout, &name);
  gk_layout *known = e ? layout_revive(e->derived) : NULL;
  return known ? known : add_derived(op, layout, &name);
}
