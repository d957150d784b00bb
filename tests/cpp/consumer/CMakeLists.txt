# A program that knows only the public headers. It is built in this tree, and against a wheel.
cmake_minimum_required(VERSION 3.24)
project(dump_checkpoint CXX)

if(NOT TARGET tensorsmith::tensorsmith)
  find_package(tensorsmith CONFIG REQUIRED)
endif()
add_executable(dump_checkpoint dump_checkpoint.cpp)
target_link_libraries(dump_checkpoint PRIVATE tensorsmith::tensorsmith)
