/* A minimal library with GPU code: the container in code.fatbin, and a wrapper that points at it. */
    .section .nv_fatbin, "a"
    .balign 8
container:
    .incbin "code.fatbin"
    .section .nvFatBinSegment, "aw"
    .balign 8
    .long 0x466243b1, 1
    .quad container, 0
