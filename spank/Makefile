# Build against the headers of the Slurm that will load the plugin: it refuses any other release.
LIBDIR ?= /usr/local/lib/slurm
OUT ?= colo.so
CFLAGS ?= -O2 -fstack-protector-strong
LDFLAGS ?= -Wl,-z,relro
WARNINGS = -Wall -Wextra -Werror -Wno-unused-parameter
SOURCES = plugin.c options.c filter.c step.c task.c logs.c ending.c shm.c preload.c

$(OUT): $(SOURCES) colo.h
	$(CC) -shared -fPIC $(WARNINGS) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) -o $@ $(SOURCES)

install: $(OUT)
	install -D -m 644 $(OUT) $(DESTDIR)$(LIBDIR)/colo.so

uninstall:
	rm -f $(DESTDIR)$(LIBDIR)/colo.so

clean:
	rm -f $(OUT)

.PHONY: install uninstall clean
