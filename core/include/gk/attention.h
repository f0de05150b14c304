// Fused attention on any layout.
#ifndef GK_ATTENTION_H
#define GK_ATTENTION_H

#include "gk/options.h"
#include "gk/sparse.h"

// What the entries of a layout stand for. It may always have 1. Otherwise it has H or B H of them
// per head, B or B H per batch entry, and Hkv or B Hkv per key head.
typedef enum { GK_PER_HEAD, GK_PER_BATCH, GK_PER_KV_HEAD } gk_attention_per;

typedef struct {
  bool has_scale;  // otherwise the scale is 1 / sqrt(D)
  double scale;

  // Added after the scale and the cap; may be NULL. It has q's dtype or f32, and lies on the
  // layout, or on that layout's one entry repeated. With no layout, it must have every element.
  const gk_sparse *bias;
  gk_attention_per per;

  double softcap;  // c turns a scaled score s into c tanh(s / c); 0 for none

  // [H] in any float dtype, or NULL: one more score for each head, which has no value.
  const gk_tensor *sinks;

  // [H, n] or [1, n] in any float dtype, or NULL: a bias for each distance from relative_first on.
  // Key j lies j - (i + Sk - Sq) from query i. A distance outside the table takes the nearest end.
  const gk_tensor *relative_bias;
  int64_t has_relative_first;  // otherwise it is -((n - 1) / 2)
  int64_t relative_first;
} gk_attention_options;

// y = softmax(scale q k^T + bias) v over the layout's present elements; a query with none gives 0.
// q is [B, H, Sq, D], k [B, Hkv, Sk, D], v [B, Hkv, Sk, Dv] and y [B, H, Sq, Dv], with D and Dv up
// to 256. H / Hkv heads in a row share one of k and v. The layout is Sq by Sk, or NULL for every
// key. A new y lies in memory in q's order of axes, and a new gradient in its argument's.
//
// By-product: "lse", f32 [B, H, Sq], the natural log-sum-exp of a query's scores and its sink, or
// -inf. gk_backward takes its gradient as an optional second dy.
// Gradients: q, k, v, bias; then sinks and relative_bias, as far as the last that is given.
GK_WITH_OPTIONS(gk_attention, (cx, q, k, v, layout, options, y, saved), gk_context *cx,
                const gk_tensor *q, const gk_tensor *k, const gk_tensor *v, const gk_layout *layout,
                const gk_attention_options *options, gk_tensor **y, gk_saved **saved);

typedef struct {
  int64_t block;       // a power of two from 16 to 128; 0 for 64
  int64_t not_causal;  // otherwise query i sees no key past i + Sk - Sq
  int64_t has_scale;   // otherwise the scale is 1 / sqrt(D)
  double scale;
} gk_selected_attention_options;

// Attention in which each token has its own blocks of keys. The tensors and "lse" are as above.
// `indices` is i32 or i64 [B, Hkv, Sq, n]: the blocks that a token sees in all heads of one key
// head, in any order. -1 means none, and a repeat counts once. Another index out of range is an
// error, on a GPU at the next wait.
//
// Gradients: q, k, v.
GK_WITH_OPTIONS(gk_selected_attention, (cx, q, k, v, indices, options, y, saved), gk_context *cx,
                const gk_tensor *q, const gk_tensor *k, const gk_tensor *v,
                const gk_tensor *indices, const gk_selected_attention_options *options,
                gk_tensor **y, gk_saved **saved);

typedef struct {
  // [B, Hkv, Sq, D] and [B, Hkv, Sq, Dv], or both NULL: the keys and values of q's positions, which
  // are written to the pools first. Without them the pools are only read.
  const gk_tensor *k, *v;

  // [D] or NULL: the weights of an RMSNorm over each head of q and of k, rounded to q's dtype.
  const gk_tensor *q_norm, *k_norm;
  int64_t has_eps;  // otherwise it is 1e-5
  double eps;

  // Whether q and k are rotated after their norms. The rest is as in gk_rotary_options.
  int64_t rotary;
  double rotary_base;
  int64_t rotary_features, rotary_interleaved;
  const gk_tensor *rotary_frequencies;
  double rotary_scale;

  int64_t has_scale;  // these four are as in gk_attention_options
  double scale, softcap;
  const gk_tensor *sinks;

  // A query sees only the keys that each of these allows. There may be a layout or blocks.
  int64_t window;           // the latest keys, with its own; 0 for all
  const gk_layout *layout;  // of the whole sequence, with a row for each position; or NULL
  int64_t per;              // GK_PER_HEAD or GK_PER_KV_HEAD: its batch is 1 or one for each
  const gk_tensor *blocks;  // as gk_selected_attention's indices, or NULL
  int64_t block;
} gk_paged_attention_options;

// Causal attention of each sequence's last Sq positions on a paged KV cache, with no backward pass.
// q is [B, H, Sq, D]. The pools `keys` [P, Hkv, page, D] and `values` [P, Hkv, page, Dv] have
// contiguous features, and are never copied. `pages` [B, n] lists each sequence's pages, and
// `lengths` [B] counts its positions, with those of q. Both are i32, or i64 at the cost of a copy.
// A query before position 0 is padding: it writes nothing, and its result is 0. A new y
// [B, H, Sq, Dv] lies in memory as [B, Sq, H, Dv].
//
// Only the table's entries for keys that are seen or written are read. A length, page or block out
// of range is an error, on a GPU at the next wait.
GK_WITH_OPTIONS(gk_paged_attention, (cx, q, keys, values, pages, lengths, options, y),
                gk_context *cx, const gk_tensor *q, gk_tensor *keys, gk_tensor *values,
                const gk_tensor *pages, const gk_tensor *lengths,
                const gk_paged_attention_options *options, gk_tensor **y);

// Attention over the union of `count` disjoint sets of keys, from each set's result [..., Dv] and
// its lse [...]. A part whose lse is -inf counts for nothing, whatever its result holds. A new
// y lies in memory like the first part if it has up to four axes, and a new gradient like its
// argument.
//
// By-product: "lse", whose gradient is an optional second dy. Gradients: each y, then each lse.
GK_API gk_status gk_merge_attention(gk_context *cx, const gk_tensor *const *ys,
                                    const gk_tensor *const *lses, int count, gk_tensor **y,
                                    gk_saved **saved);

#endif
