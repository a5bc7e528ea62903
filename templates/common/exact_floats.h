/* Arithmetic in this file rounds as it is written, whatever flags a trainer builds with. Exception
 * flags are no part of that, and GCC vectorises a select only if it may evaluate both sides. */
#ifndef TILEMLP_EXACT_FLOATS_H
#define TILEMLP_EXACT_FLOATS_H

#ifdef __clang__
#pragma float_control(precise, on)
#pragma clang fp contract(off)
#elif defined(__GNUC__)
#pragma GCC optimize("no-fast-math", "no-unsafe-math-optimizations", "no-finite-math-only")
#pragma GCC optimize("no-associative-math", "no-reciprocal-math", "signed-zeros", "fp-contract=off")
#pragma GCC optimize("no-trapping-math") /* last, since the first line turns it on */
#endif

#endif
