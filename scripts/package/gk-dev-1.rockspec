-- From the top of a checkout:  luarocks --lua-version 5.4 make scripts/package/gk-dev-1.rockspec
rockspec_format = "3.0"
package = "gk"
version = "dev-1"
source = { url = "file://." }
description = {
  summary = "Grouped and block-sparse tensor operations on NVIDIA GPUs and on the CPU",
}
supported_platforms = { "linux" }
dependencies = { "lua >= 5.4, < 5.5" }

-- LuaRocks moves whatever is in LIBDIR to its own tree of modules. So only gk.so goes there, and
-- it finds libgk, which stays in the rock's folder, by an absolute path.
build = {
  type = "cmake",
  variables = {
    CMAKE_INSTALL_PREFIX = "$(PREFIX)/gk",
    CMAKE_INSTALL_RPATH = "$(PREFIX)/gk/lib",
    GK_INSTALL_MODULEDIR = "$(LIBDIR)",
  },
}
