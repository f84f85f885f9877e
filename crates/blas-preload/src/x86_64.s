// The stub behind every exported name; r11d holds the name's index. It saves the argument registers
// (`Saved` in entry.rs), calls `dispatch`, and jumps to the address returned, or returns if it is 0.
.pushsection .text
.p2align 4
.globl gpuwhy_enter
.hidden gpuwhy_enter
.type gpuwhy_enter, @function
gpuwhy_enter:
    .cfi_startproc
    sub rsp, 184
    .cfi_adjust_cfa_offset 184
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7
    movaps [rsp + 16 * \number], xmm\number
    .endr
    mov [rsp + 128], rax
    mov [rsp + 136], rdi
    mov [rsp + 144], rsi
    mov [rsp + 152], rdx
    mov [rsp + 160], rcx
    mov [rsp + 168], r8
    mov [rsp + 176], r9
    mov edi, r11d
    mov rsi, rsp
    call {dispatch}
    mov r11, rax
    .irp number, 0, 1, 2, 3, 4, 5, 6, 7
    movaps xmm\number, [rsp + 16 * \number]
    .endr
    mov rax, [rsp + 128]
    mov rdi, [rsp + 136]
    mov rsi, [rsp + 144]
    mov rdx, [rsp + 152]
    mov rcx, [rsp + 160]
    mov r8, [rsp + 168]
    mov r9, [rsp + 176]
    add rsp, 184
    .cfi_adjust_cfa_offset -184
    test r11, r11
    jz 2f
    jmp r11
2:
    xor eax, eax
    ret
    .cfi_endproc
.size gpuwhy_enter, . - gpuwhy_enter
.popsection
