// A host with no Lua in it. It prints gk's version and the product of two vectors.
#include <gk.h>
#include <stdio.h>

static gk_status dot_with_itself(gk_context *cx, const float values[3], float *result) {
  gk_tensor *x = NULL, *y = NULL;
  gk_status status = gk_empty(cx, (gk_device){GK_CPU, 0}, GK_F32, (gk_shape){1, {3}}, &x);
  if (status == GK_OK) status = gk_tensor_write(cx, x, values, 3 * sizeof *values);
  if (status == GK_OK) status = gk_matmul(cx, x, x, NULL, &y, NULL);
  if (status == GK_OK) status = gk_tensor_read(cx, y, result, sizeof *result);
  gk_tensor_release(x);
  gk_tensor_release(y);
  return status;
}

int main(void) {
  gk_context *cx = NULL;
  if (gk_context_create(&cx) != GK_OK) return 1;
  float result = 0;
  gk_status status = dot_with_itself(cx, (const float[]){1, 2, 3}, &result);
  if (status == GK_OK) {
    printf("%s %g\n", gk_version(), result);
  } else {
    fprintf(stderr, "%s\n", gk_last_error(cx));
  }
  gk_context_release(cx);
  return status != GK_OK;
}
