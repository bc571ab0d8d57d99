# Builds a CUDA target for ROCm. `gpuext env --cmake` prints this module, which works with that gpuext alone.
#
#   gpuext_find_rocm([REQUIRED])
#     Sets GPUEXT_ROCM_FOUND, GPUEXT_ROCM_HOME and GPUEXT_ROCM_VERSION, and defines the target gpuext::hip.
#
#   gpuext_hipify(<target> [ARCH <arch>...] [MAP <file>] [DEVICE_FLAGS <flag>...])
#     Replaces the target's sources by HIP translations, which are kept up to date in the build tree.
#     Call it once the target has its sources, include folders and libraries, in the folder that defines it.

include_guard(GLOBAL)
if(CMAKE_VERSION VERSION_LESS 3.20)
  message(FATAL_ERROR "gpuext needs CMake 3.20 or later")
endif()
cmake_policy(VERSION 3.20)
find_program(GPUEXT gpuext REQUIRED)

function(gpuext_find_rocm)
  execute_process(COMMAND "${GPUEXT}" env --json OUTPUT_VARIABLE report COMMAND_ERROR_IS_FATAL ANY)
  string(JSON home ERROR_VARIABLE missing GET "${report}" rocm found home)
  if(missing)
    if("REQUIRED" IN_LIST ARGN)
      string(JSON reason GET "${report}" rocm error)
      message(FATAL_ERROR "gpuext: ${reason}")
    endif()
    set(GPUEXT_ROCM_FOUND FALSE PARENT_SCOPE)
    return()
  endif()
  string(JSON version GET "${report}" rocm found version)
  set(GPUEXT_ROCM_FOUND TRUE PARENT_SCOPE)
  set(GPUEXT_ROCM_HOME "${home}" PARENT_SCOPE)
  set(GPUEXT_ROCM_VERSION "${version}" PARENT_SCOPE)
  if(TARGET gpuext::hip)
    return()
  endif()

  # ROCm from pip has the runtime under its versioned name alone.
  find_library(runtime_found NAMES amdhip64 libamdhip64.so.8 libamdhip64.so.7 libamdhip64.so.6 NAMES_PER_DIR
               HINTS "${home}/lib" "${home}/lib64" REQUIRED)
  add_library(gpuext::hip UNKNOWN IMPORTED GLOBAL)
  set_target_properties(gpuext::hip PROPERTIES
    IMPORTED_LOCATION "${runtime_found}"
    INTERFACE_INCLUDE_DIRECTORIES "${home}/include"
    INTERFACE_COMPILE_DEFINITIONS "__HIP_PLATFORM_AMD__=1;USE_ROCM=1"
    GPUEXT_HOME "${home}")
  unset(runtime_found CACHE)
  message(STATUS "Found ROCm: ${home} (HIP ${version})")
endfunction()

# Gives a generator expression that puts a prefix on each item of another.
function(_gpuext_each out items prefix)
  set(items "$<FILTER:${items},EXCLUDE,^$>")
  set(${out} "$<$<BOOL:${items}>:${prefix}$<JOIN:${items},$<SEMICOLON>${prefix}>>" PARENT_SCOPE)
endfunction()

function(gpuext_hipify target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NATIVE_WARPS" "MAP" "ARCH;DEVICE_FLAGS;ALLOW")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "gpuext_hipify: unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  get_target_property(defined_in ${target} SOURCE_DIR)
  if(NOT defined_in STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    message(FATAL_ERROR "gpuext_hipify: call it in ${defined_in}, which defines ${target}")
  endif()
  if(NOT TARGET gpuext::hip)
    gpuext_find_rocm(REQUIRED)
  endif()
  get_target_property(home gpuext::hip GPUEXT_HOME)

  set(work "${CMAKE_CURRENT_BINARY_DIR}/gpuext/${target}")
  set(object "${work}.o")
  set(digest "${work}/headers.sha256")
  set(originals "")
  set(host "")
  set(others "")
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    if(NOT source MATCHES "\\.(cu|hip|c|cc|cpp|cxx)$")
      list(APPEND others "${source}")
      continue()
    endif()
    get_source_file_property(generated "${source}" GENERATED)
    set(base "${CMAKE_CURRENT_SOURCE_DIR}")
    if(generated)
      set(base "${CMAKE_CURRENT_BINARY_DIR}")
    endif()
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${base}" NORMALIZE)
    list(APPEND originals "${source}")
    if(NOT source MATCHES "\\.(cu|hip)$")
      list(APPEND host "${work}/hip${source}")
      foreach(property COMPILE_DEFINITIONS COMPILE_FLAGS COMPILE_OPTIONS)
        get_property(value SOURCE "${source}" PROPERTY ${property})
        set_property(SOURCE "${work}/hip${source}" PROPERTY ${property} "${value}")
      endforeach()
    endif()
  endforeach()
  if(NOT originals)
    message(FATAL_ERROR "gpuext_hipify: ${target} has no sources to translate")
  endif()

  # The variable is read now, so that the build does not depend on the shell that runs it.
  if(NOT arg_ARCH AND CMAKE_HIP_ARCHITECTURES)
    set(arg_ARCH ${CMAKE_HIP_ARCHITECTURES})
  elseif(NOT arg_ARCH)
    set(GPUEXT_ROCM_ARCH "$ENV{PYTORCH_ROCM_ARCH}" CACHE STRING "AMD architectures; if empty, those of this machine's cards")
    set(arg_ARCH ${GPUEXT_ROCM_ARCH})
  endif()
  list(TRANSFORM arg_ARCH PREPEND "--arch=" OUTPUT_VARIABLE options)
  if(arg_MAP)
    list(APPEND options "--map=${arg_MAP}")
  endif()
  if(arg_NATIVE_WARPS)
    list(APPEND options --native-warps)
  endif()
  list(TRANSFORM arg_ALLOW PREPEND "--allow=")
  list(APPEND options ${arg_ALLOW})
  separate_arguments(flags UNIX_COMMAND "${CMAKE_CUDA_FLAGS}")
  get_target_property(standard ${target} CXX_STANDARD)
  if(standard AND standard GREATER 17 AND NOT standard EQUAL 98)
    list(PREPEND flags "-std=c++${standard}")
  endif()
  list(APPEND flags ${arg_DEVICE_FLAGS})
  list(TRANSFORM flags PREPEND "--device-flag=")
  _gpuext_each(includes "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>" "--include-dir=")
  _gpuext_each(defines "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>" "--define=")

  # gpuext knows what is out of date, so it runs on every build. It leaves unchanged files alone.
  file(WRITE "${work}/.gpuext" "")
  add_custom_target(${target}_hipify
    COMMAND "${CMAKE_COMMAND}" -E env "ROCM_HOME=${home}" "CXX=${CMAKE_CXX_COMPILER}"
            "${GPUEXT}" build --for-cmake --backend rocm --build-dir "${work}" -o "${object}"
            ${options} ${flags} "${includes}" "${defines}"
            "$<$<CONFIG:Debug,RelWithDebInfo>:--device-flag=-g>"
            "$<$<CONFIG:Release,RelWithDebInfo,MinSizeRel>:--define=NDEBUG>"
            ${originals}
    DEPENDS ${originals}
    BYPRODUCTS "${object}" "${digest}" ${host}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Translating ${target} to HIP"
    COMMAND_EXPAND_LISTS VERBATIM)
  add_dependencies(${target} ${target}_hipify)

  if(host)
    # A source's include folders may not refer to its own target's, so they are gathered here.
    get_property(folders TARGET ${target} PROPERTY INCLUDE_DIRECTORIES)
    get_property(libraries TARGET ${target} PROPERTY LINK_LIBRARIES)
    foreach(library IN LISTS libraries)
      if(TARGET "${library}")
        list(APPEND folders "$<TARGET_PROPERTY:${library},INTERFACE_INCLUDE_DIRECTORIES>")
      endif()
    endforeach()
    list(JOIN folders "$<SEMICOLON>" folders)
    _gpuext_each(translated "${folders}" "${work}/hip")
    set_source_files_properties(${host} PROPERTIES INCLUDE_DIRECTORIES "${translated}" OBJECT_DEPENDS "${digest}")
  endif()
  set_source_files_properties("${object}" PROPERTIES EXTERNAL_OBJECT TRUE)
  set_property(TARGET ${target} PROPERTY SOURCES ${others} ${host} "${object}")
  set_property(TARGET ${target} PROPERTY LINKER_LANGUAGE CXX)
  # Properties, because target_link_libraries refuses to mix its plain and keyword forms.
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES gpuext::hip)
  get_target_property(type ${target} TYPE)
  if(type STREQUAL "STATIC_LIBRARY")
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES "$<LINK_ONLY:gpuext::hip>")
  elseif(type STREQUAL "OBJECT_LIBRARY")
    message(FATAL_ERROR "gpuext_hipify: CMake cannot add compiled objects to an OBJECT library; make ${target} STATIC")
  endif()
endfunction()
