# A project that uses gk: from the git repository REPOSITORY if that is set, else as installed.
cmake_minimum_required(VERSION 3.22)
project(hosts LANGUAGES C CXX)

if(REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(gk GIT_REPOSITORY ${REPOSITORY} GIT_TAG tested)
  FetchContent_MakeAvailable(gk)
else()
  find_package(gk ${VERSION} REQUIRED COMPONENTS ${COMPONENTS})
endif()

add_executable(c_host host.c)
target_link_libraries(c_host PRIVATE gk::gk)

if(TARGET gk::lua)
  add_executable(cxx_host host.cpp)
  target_link_libraries(cxx_host PRIVATE gk::lua)
endif()

file(GENERATE OUTPUT paths CONTENT "$<TARGET_FILE:gk::program>\n$<TARGET_FILE:gk::module>\n")
