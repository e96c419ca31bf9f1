def linearize(traceable, primals_ft, has_aux=False, is_vjp=False):
    return traceable(*primals_ft)
