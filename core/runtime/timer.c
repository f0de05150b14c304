// A device's stopwatch.
#include "runtime/context.h"

gk_status gk_timer_start(gk_context *cx, gk_device id, double lead) {
  if (!(lead >= 0 && lead <= 1)) {
    return context_fail(cx, GK_ERROR_ARGUMENT, "time: lead must be from 0 to 1, got %g", lead);
  }
  device *dev;
  gk_status status = refuse_capture(cx, "time");
  if (status == GK_OK) status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  dev->backend->enter(dev->queue);
  status = dev->backend->timer_start(dev->queue, lead);
  dev->backend->leave(dev->queue);
  dev->is_timing = status == GK_OK;
  return device_status(dev, "time", status);
}

gk_status gk_timer_stop(gk_context *cx, gk_device id, double *seconds) {
  device *dev;
  gk_status status = refuse_capture(cx, "time");
  if (status == GK_OK) status = context_device(cx, id, &dev);
  if (status != GK_OK) return status;
  if (!dev->is_timing) {
    return context_fail(cx, GK_ERROR_ARGUMENT,
                        "time: the stopwatch of %s is not running (timings cannot nest)",
                        gk_device_name(id));
  }
  dev->is_timing = false;
  dev->backend->enter(dev->queue);
  status = dev->backend->timer_stop(dev->queue, seconds);
  dev->backend->leave(dev->queue);
  return status == GK_OK ? device_sync(dev, "time") : device_status(dev, "time", status);
}
