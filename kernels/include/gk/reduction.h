// The kinds of reduction. Include <gk.h>, not this file.
#ifndef GK_REDUCTION_H
#define GK_REDUCTION_H

typedef enum { GK_SUM, GK_MEAN, GK_MAX, GK_MIN, GK_ARGMAX, GK_ARGMIN, GK_ANY, GK_ALL } gk_reduction;

#endif
