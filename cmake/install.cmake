# Says where things are installed: in the Python package, or in a prefix's usual folders.
if(GENAI_OPS_PYTHON)
  set(library_folder genai_ops)
  set(backend_folder genai_ops)
  set(include_folder genai_ops/include)
  set(package_folder genai_ops/cmake)
else()
  include(GNUInstallDirs)
  set(library_folder ${CMAKE_INSTALL_LIBDIR})
  set(backend_folder ${CMAKE_INSTALL_LIBDIR}/genai_ops)
  set(include_folder ${CMAKE_INSTALL_INCLUDEDIR})
  set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/genai_ops)
endif()

# For a library that is loaded at run time.
function(install_backend target)
  install(TARGETS ${target} LIBRARY DESTINATION ${backend_folder})
  set_property(GLOBAL APPEND PROPERTY GENAI_OPS_BACKENDS ${target})
endfunction()
