# Start from the folder that `fusionsplit plugin build --emit-source DIR` writes: it adds images.h.
#
#   cmake -S . -B build -DTENSORRT_INCLUDE=/path/to/TensorRT/include
#   cmake --build build --config Release
#
# To build the plugin into a program, add_subdirectory() this folder and link fusionsplit_barrier_objects.
cmake_minimum_required(VERSION 3.16)
project(fusionsplit_barrier LANGUAGES CXX)

if(NOT EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/images.h")
  message(FATAL_ERROR "images.h is missing: write this project with `fusionsplit plugin build --emit-source DIR`.")
endif()
find_path(TENSORRT_INCLUDE NvInferRuntime.h HINTS ENV TENSORRT_INCLUDE PATH_SUFFIXES include)
if(NOT EXISTS "${TENSORRT_INCLUDE}/NvInferRuntime.h")
  message(FATAL_ERROR "TensorRT's headers were not found: set -DTENSORRT_INCLUDE=FOLDER.")
endif()
option(FUSIONSPLIT_V2 "Use IPluginV2DynamicExt on TensorRT 10 and 11 too, for onnxruntime before 1.22" OFF)
find_package(Threads REQUIRED)

add_library(fusionsplit_barrier_objects OBJECT kernel.cpp library.cpp)
set_target_properties(fusionsplit_barrier_objects PROPERTIES
  CXX_STANDARD 17 POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(fusionsplit_barrier_objects PRIVATE shim)
target_include_directories(fusionsplit_barrier_objects SYSTEM PRIVATE "${TENSORRT_INCLUDE}")
target_compile_definitions(fusionsplit_barrier_objects PRIVATE $<$<BOOL:${FUSIONSPLIT_V2}>:FUSIONSPLIT_V2>)
target_link_libraries(fusionsplit_barrier_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

add_library(fusionsplit_barrier SHARED)
target_link_libraries(fusionsplit_barrier PRIVATE fusionsplit_barrier_objects)
if(NOT WIN32)
  # The registry keeps pointers into the library after loadLibrary has closed it.
  target_link_options(fusionsplit_barrier PRIVATE "LINKER:-z,nodelete")
endif()
