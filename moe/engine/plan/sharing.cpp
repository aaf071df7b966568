#include "engine/plan/sharing.h"

#include <algorithm>
#include <set>

#include "engine/base/numbers.h"

namespace moe {
namespace {

using Tenants = std::map<std::string, Tenant>;
using Group = std::vector<std::string>;

bool helps(const Needs& other, const Needs& own) {
    return other.sized || 2 * other.weight_bytes <= own.weight_bytes;
}

bool fit_together(const PoolBytes& budget, const Tenants& tenants, const Group& group) {
    return std::all_of(budget.begin(), budget.end(), [&](const auto& pool) {
        uint64_t sum = 0, users = 0;
        for (const std::string& name : group) {
            const uint64_t least = bytes_in(tenants.at(name).needs.least, pool.first);
            sum += least;
            users += least > 0;
        }
        return sum <= pool.second || users < 2;
    });
}

// Helpers before its peers, and the largest first, since a smaller one can have the room of a larger.
Share choose_company(const PoolBytes& budget, const Tenants& tenants, const std::string& name, size_t together) {
    const Tenant& own = tenants.at(name);
    Group wanted;
    for (const auto& [other, tenant] : tenants) {
        if (other != name && tenant.expected && (helps(tenant.needs, own.needs) || (own.insists && tenant.insists)))
            wanted.push_back(other);
    }
    const auto rank = [&](const std::string& other) {
        const Needs& needs = tenants.at(other).needs;
        return std::pair(helps(needs, own.needs), needs.weight_bytes);
    };
    std::stable_sort(wanted.begin(), wanted.end(), [&](const auto& a, const auto& b) { return rank(a) > rank(b); });
    Share share;
    for (const std::string& other : wanted) {
        if (share.beside.size() + 1 >= together) break;
        Group group = share.beside;
        group.insert(group.end(), {name, other});
        (fit_together(budget, tenants, group) ? share.beside : share.crowded_out).push_back(other);
    }
    return share;
}

// Level by level, in equal parts. What one cannot use goes to the others.
std::map<std::string, uint64_t> divide_pool(const std::string& pool, uint64_t left, const Tenants& tenants,
                                            Group group) {
    std::map<std::string, uint64_t> parts;
    for (const auto level : {&Needs::least, &Needs::usual, &Needs::most}) {
        const auto lack = [&](const std::string& name) {
            return minus(bytes_in(tenants.at(name).needs.*level, pool), parts[name]);
        };
        std::stable_sort(group.begin(), group.end(), [&](const auto& a, const auto& b) { return lack(a) < lack(b); });
        for (size_t i = 0; i < group.size(); ++i) {
            const uint64_t more = std::min<uint64_t>(lack(group[i]), left / (group.size() - i));
            parts[group[i]] += more;
            left -= more;
        }
    }
    return parts;
}

}  // namespace

std::map<std::string, Share> divide_memory(const PoolBytes& budget, const Tenants& tenants, size_t together) {
    std::map<std::string, Share> shares;
    std::set<std::string> guests;
    for (const auto& [name, tenant] : tenants) {
        const Share& share = shares[name] = choose_company(budget, tenants, name, together);
        guests.insert(share.beside.begin(), share.beside.end());
    }
    // One that several leave room for gets the smallest of those parts, so that it fits beside each.
    for (const auto& [name, tenant] : tenants) {
        Group group = shares.at(name).beside;
        group.push_back(name);
        for (const auto& [pool, bytes] : budget) {
            for (const auto& [member, part] : divide_pool(pool, bytes, tenants, group)) {
                if (member != name && !tenant.expected) continue;  // a chance visitor changes no other's share
                uint64_t& so_far = shares.at(member).bytes.try_emplace(pool, part).first->second;
                so_far = std::min(so_far, part);
            }
        }
    }
    // One that nobody leaves room for has what its company does not.
    for (auto& [name, share] : shares) {
        if (guests.count(name)) continue;
        const Needs& needs = tenants.at(name).needs;
        for (auto [pool, left] : budget) {
            for (const std::string& other : share.beside) left = minus(left, shares.at(other).bytes.at(pool));
            if (left >= bytes_in(needs.least, pool)) share.bytes[pool] = std::min(left, bytes_in(needs.most, pool));
        }
    }
    return shares;
}

}  // namespace moe
