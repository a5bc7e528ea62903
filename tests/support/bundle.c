/* Compile with -DBUNDLE=<the spec's name>. */
#include "support/bundle.h"

#define PASTE(a, b) a##b
#define SYMBOL(name, suffix) PASTE(name, suffix)
#define QUOTE(text) #text
#define STRING(text) QUOTE(text)

#include STRING(BUNDLE.h)

const char *bundle_name(void) {
  return STRING(BUNDLE);
}

tilemlp_config bundle_config(int64_t intermediate) {
  return SYMBOL(BUNDLE, _config)(intermediate);
}

tilemlp_status bundle_create(const tilemlp_config *config, tilemlp_context **context) {
  return SYMBOL(BUNDLE, _create)(config, context);
}
