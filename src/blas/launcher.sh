#!/bin/sh
# A launcher from `gpuwhy blas install`. It starts the next program of this name, with the GPU BLAS.
# Its variables have a prefix, so that they cannot overwrite one that the program inherits.
gpuwhy_name=@NAME@
@SETTINGS@
gpuwhy_resolve() { command -p readlink -f -- "$1" 2> /dev/null || readlink -f -- "$1"; }
gpuwhy_self=$(gpuwhy_resolve "$0") || exit 127
gpuwhy_folder=${gpuwhy_self%/*/*}/lib
gpuwhy_library=$gpuwhy_folder/libgpuwhy_blas.so

# LD_PRELOAD cannot hold a space, but the library path can.
case $gpuwhy_folder in *' '*)
    export LD_LIBRARY_PATH="$gpuwhy_folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    gpuwhy_library=libgpuwhy_blas.so
esac

set -f
IFS=': '
gpuwhy_preload=$gpuwhy_library
for gpuwhy_entry in ${LD_PRELOAD-}; do
    case $gpuwhy_entry in
        '' | *libnvblas.so*) ;;
        # Under `gpuwhy blas run`, or inside another launcher, keep the copy that is preloaded already.
        *libgpuwhy_blas.so)
            gpuwhy_preload=$gpuwhy_entry${gpuwhy_preload#"$gpuwhy_library"}
            gpuwhy_library=$gpuwhy_entry ;;
        *) gpuwhy_preload=$gpuwhy_preload:$gpuwhy_entry ;;
    esac
done

gpuwhy_is_launcher() {
    [ -e "${1%/*/*}/lib/libgpuwhy_blas.so" ] && [ -r "$1" ] || return
    { read -r gpuwhy_line && read -r gpuwhy_line; } < "$1" 2> /dev/null
    case $gpuwhy_line in '# A launcher from '?gpuwhy*) ;; *) false ;; esac
}

IFS=:
gpuwhy_places=${PATH-}@PLACES@
for gpuwhy_place in $gpuwhy_places; do
    gpuwhy_program=${gpuwhy_place:-.}/$gpuwhy_name
    [ -f "$gpuwhy_program" ] && [ -x "$gpuwhy_program" ] || continue
    gpuwhy_is_launcher "$(gpuwhy_resolve "$gpuwhy_program")" && continue
    # A shim of pyenv or asdf may search the path again, and come back here in the same process.
    case $gpuwhy_program in */shims/*)
        [ "${GPUWHY_BLAS_SHIM-}" = "$$" ] && continue
        export GPUWHY_BLAS_SHIM=$$
    esac
    export LD_PRELOAD="$gpuwhy_preload"
    exec "$gpuwhy_program" "$@"
done
echo "gpuwhy: $gpuwhy_name was not found on the PATH, apart from the launcher $gpuwhy_self" >&2
exit 127
