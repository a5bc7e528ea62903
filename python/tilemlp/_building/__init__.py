"""From a spec to a shared library: the generator, the compilers and the cache."""
