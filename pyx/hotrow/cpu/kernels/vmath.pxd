"""Elementary functions on vectors. Each passes NaN through."""

from hotrow.cpu.kernels.simd cimport (
    vabs, vadd, vdiv, vec, vfma, vless, vmin, vmul, vneg, vround, vscale2, vselect, vsplat, vsub, vzero,
)


cdef inline vec vexp(vec x) noexcept nogil:
    """e^x within 3 ulp. It may be infinite from x = 88.3, and is 0 below -87, where subnormals would be slow."""
    cdef vec capped = vmin(vsplat(89.0), x)
    cdef vec n = vround(vmul(capped, vsplat(1.44269504)))
    # ln 2 in two parts, of which the first multiplies exactly.
    cdef vec r = vfma(n, vsplat(2.12194440e-4), vfma(n, vsplat(-0.693359375), capped))
    # The minimax polynomial for relative error on |r| <= ln(2) / 2.
    cdef vec p = vfma(r, vsplat(0.00829030601), vsplat(0.0418979754))
    p = vfma(p, r, vsplat(0.166676366))
    p = vfma(p, r, vsplat(0.499991492))
    p = vfma(p, r, vsplat(0.999999707))
    p = vfma(p, r, vsplat(1.0))
    return vselect(vless(x, vsplat(-87.0)), vzero(), vscale2(p, n))


cdef inline vec vsigmoid(vec x) noexcept nogil:
    return vdiv(vsplat(1.0), vadd(vsplat(1.0), vexp(vneg(x))))


cdef inline vec vsilu(vec x) noexcept nogil:
    return vdiv(x, vadd(vsplat(1.0), vexp(vneg(x))))


cdef inline vec vsilu_slope(vec x, vec sigmoid) noexcept nogil:
    """The derivative of silu at x, given sigmoid(x)."""
    return vmul(sigmoid, vfma(x, vsub(vsplat(1.0), sigmoid), vsplat(1.0)))


cdef inline vec vnormal_pdf(vec x) noexcept nogil:
    return vmul(vsplat(0.398942280), vexp(vmul(vmul(x, x), vsplat(-0.5))))


cdef inline vec vnormal_cdf(vec x, vec pdf) noexcept nogil:
    """The normal distribution function at x, given the density there (Abramowitz and Stegun 26.2.17)."""
    cdef vec t = vdiv(vsplat(1.0), vfma(vabs(x), vsplat(0.2316419), vsplat(1.0)))
    cdef vec p = vfma(t, vsplat(1.330274429), vsplat(-1.821255978))
    p = vfma(p, t, vsplat(1.781477937))
    p = vfma(p, t, vsplat(-0.356563782))
    p = vfma(p, t, vsplat(0.319381530))
    cdef vec tail = vmul(vmul(p, t), pdf)
    return vselect(vless(x, vzero()), tail, vsub(vsplat(1.0), tail))
