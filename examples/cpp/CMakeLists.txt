cmake_minimum_required(VERSION 3.24)
project(zero_slice CXX)

find_package(tensorsmith CONFIG REQUIRED)
add_executable(zero_slice zero_slice.cpp)
target_link_libraries(zero_slice PRIVATE tensorsmith::tensorsmith)
