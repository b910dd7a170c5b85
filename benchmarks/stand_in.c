/* nvidia-smi, nvidia-imex and nvidia-imex-ctl, by the name it is run under.
 *
 * The simulator is Python, and would cost more than the supervisors that are measured. This does
 * only what a healthy node needs, and keeps the simulator's journal.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define VERSION "580.95.05"
enum { COMMAND_PORT = 50005, START_SECONDS = 1, MOST_NODES = 64 };

static char *slurp(const char *path) {
    size_t size = 0;
    char *text = NULL;
    FILE *file = fopen(path, "r");
    return file && getdelim(&text, &size, 0, file) > 0 ? text : strdup("");
}

static char *setting(const char *config, const char *key) {
    const char *at = strstr(config, key);
    at = at ? at + strlen(key) : "";
    return strndup(at, strcspn(at, "\n"));
}

static void record(const char *event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int journal = open("journal", O_WRONLY | O_APPEND | O_CREAT, 0644);
    dprintf(journal, "%.6f %s %d\n", now.tv_sec + now.tv_nsec / 1e9, event, getpid());
    close(journal);
}

static struct sockaddr_in command_port(const char *address) {
    return (struct sockaddr_in){AF_INET, htons(COMMAND_PORT), {inet_addr(address)}, {0}};
}

static int call(const char *address) {
    struct sockaddr_in at = command_port(address);
    int link = socket(AF_INET, SOCK_STREAM, 0);
    return strncmp(address, "127.", 4) || connect(link, (void *)&at, sizeof at) ? -1 : link;
}

static int imex(const char *address) {
    signal(SIGUSR1, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    record("start");
    dprintf(2, "IMEX version: " VERSION " is running with the following configuration options\n");
    sleep(START_SECONDS);
    struct sockaddr_in at = command_port(address);
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(listener, (void *)&at, sizeof at) || listen(listener, 1024)) return perror("bind"), 1;
    record("ready");
    dprintf(2, "GPU event successfully subscribed\n");
    for (;;) {
        int client = accept(listener, NULL, NULL);
        send(client, "READY\n", 6, MSG_NOSIGNAL);
        close(client);
    }
}

static int query(const char *address) {
    char state[16] = "";
    if (read(call(address), state, sizeof state - 1) > 0) return fputs(state, stdout) < 0;
    puts("Query Status returned error code: 14, connection refused");
    return 1;
}

/* Two daemons count as linked if both listen. */
static int matrix(char *nodes) {
    char *names[MOST_NODES], *hosts = slurp("/etc/hosts");
    int up[MOST_NODES], count = 0;
    for (char *name = strtok(nodes, "\n"); name && count < MOST_NODES; name = strtok(NULL, "\n")) {
        char *line = strstr(hosts, name), address[16] = "";
        while (line && line > hosts && line[-1] != '\n') line--;
        sscanf(line ? line : name, "%15s", address);
        up[count] = call(address) >= 0;
        names[count++] = name;
    }
    printf("{\"nodes\":{");
    for (int from = 0; from < count; from++) {
        printf("%s\"%d\":{\"status\":\"%s\",\"host\":\"%s\",\"connections\":{", from ? "," : "",
               from, up[from] ? "READY" : "UNAVAILABLE", names[from]);
        for (int to = 0; to < count; to++)
            printf("%s\"%d\":{\"host\":\"%s\",\"status\":\"%s\",\"changed\":true}", to ? "," : "",
                   to, names[to], up[from] && up[to] ? "CONNECTED" : "INVALID");
        printf("},\"changed\":true,\"version\":\"%s\",\"hostName\":\"\"}", up[from] ? VERSION : "");
    }
    return puts("}}") < 0;
}

int main(int count, char **words) {
    char own[PATH_MAX] = "";
    if (readlink("/proc/self/exe", own, sizeof own - 1) < 0) return 2;
    const char *name = strdup(basename(own));
    if (chdir(dirname(own)) || chdir("../..")) return 2; /* the simulated machine's folder */
    if (!strcmp(name, "nvidia-smi")) return fputs(slurp("smi-output"), stdout) < 0;
    if (count < 3) return puts("IMEX version is: " VERSION) < 0;
    const char *config = slurp(words[2]);
    const char *address = setting(config, "\nIMEX_CMD_BIND_INTERFACE_IP=");
    if (!strcmp(name, "nvidia-imex")) return imex(address);
    int port = atoi(setting(config, "\nIMEX_CMD_PORT="));
    if (port && port != COMMAND_PORT) address = ""; /* nobody listens there */
    if (count > 3 && !strcmp(words[3], "-q")) return query(address);
    return matrix(slurp(setting(config, "\nIMEX_NODE_CONFIG_FILE=")));
}
