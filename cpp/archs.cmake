# Sets ATOMATTN_ARCHS to the list of architectures to build, from the environment variable of that name.
set(ATOMATTN_ARCHS $ENV{ATOMATTN_ARCHS})
list(REMOVE_ITEM ATOMATTN_ARCHS none)
